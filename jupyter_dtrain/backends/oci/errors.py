"""Explains OCI's errors. A message's first line says what happened, and the rest what to do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..batch.client import ApiError, quote_log

_QUOTA = re.compile(r"(limit|quota)s? ?(\w+ )?exceeded|service limits?|exceed\w* .*quota", re.IGNORECASE)
_MORE_QUOTA = (
    "Ask for more in the console, under Limits, Quotas and Usage, for the service Data Science. Or choose "
    "another --machine, fewer --nodes or a smaller --disk."
)


def refusal(error: ApiError) -> str | None:
    """Explains an error from the API. Returns None if trying again may help."""
    if error.status and error.status < 500 and error.code in ("LimitExceeded", "QuotaExceeded"):
        return f"The job needs more quota. OCI says: {error}\n{_MORE_QUOTA}"
    if error.status == 401:
        return str(error)
    if error.status in (403, 404):
        return (
            f"OCI says: {error}\nIt says the same of what is missing and what is forbidden. Check --region "
            "and each OCID, and the policies that `dtrain doctor --backend oci` tests."
        )
    if error.status == 400 and "shape" in str(error).lower():
        return f"OCI does not take that shape. It says: {error}\nCheck --machine, --cpus and --memory."
    if error.status in (400, 409, 413, 422):
        return f"OCI says: {error}\n--dry-run prints the request."
    return None


def is_out_of_capacity(details: str) -> bool:
    return "capacity" in details.lower() and not _QUOTA.search(details)


def without_log(details: str) -> str | None:
    """Explains a failed run, if its `lifecycleDetails` are enough for that."""
    if _QUOTA.search(details):
        return f"the job needs more quota. OCI says: {details}\n{_MORE_QUOTA}"
    if is_out_of_capacity(details):
        return (
            f"OCI has no such machines free. It says: {details}\n"
            "This is not your quota. Try again later, or with another --machine or --region."
        )
    return None


def failure(details: str, log: Sequence[str] | None) -> str:
    """Explains a failed run from its details and its log. `log` is None if the job keeps none."""
    text = "\n".join([details, *(log or ())]).lower()
    if "mount" in text or "can't open file" in text:
        advice = "Check that a policy lets job runs manage the objects of each bucket that the job names."
    elif "image" in details.lower():
        advice = "Check --image, that it has python3, and that a policy lets job runs read repos."
    elif "conda" in details.lower():
        advice = "Check --conda. The console's Environment Explorer lists the slugs that are not deprecated."
    else:
        advice = "With --log-group OCID, what a node prints as it starts is kept." if log is None else ""
    said = f"OCI says: {details or 'the run failed, and no more'}"
    return "\n".join(filter(None, [said, advice, quote_log(log or ())]))
