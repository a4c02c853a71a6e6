"""The description of a job. Flags, TOML keys, help and completion all derive from it."""

from .job import Control, JobSpec
from .pool import Pool

__all__ = ["Control", "JobSpec", "Pool"]
