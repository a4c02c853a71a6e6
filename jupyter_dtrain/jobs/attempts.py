"""A job's attempts. To its backend each is a job of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .folder import JobFolder

if TYPE_CHECKING:
    from .plan import Plan


def plan_retries(plan: Plan, draft: JobFolder) -> None:
    """Only the kernel can plan, so the requests of all later attempts are kept with the job."""
