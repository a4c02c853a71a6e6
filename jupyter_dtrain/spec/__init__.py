"""Describes a job's settings. Flags, TOML keys, help and completion all derive from these classes."""

from .job import Control, JobSpec
from .pool import Pool

__all__ = ["Control", "JobSpec", "Pool"]
