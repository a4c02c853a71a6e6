"""Cloud Logging's entries:list, with entries that come late, out of order and twice."""

import random
import threading
import time

from .filters import compile_filter
from .protocol import PROJECT, ApiError, RateLimit, check_project, page_position, page_token, timestamp

SERVICE = "logging.googleapis.com"
FIELDS = (
    r"timestamp|receiveTimestamp|insert_?[iI]d|log_?[nN]ame|severity|textPayload|jsonPayload\.message"
    r"|resource\.type|resource\.labels\.(job_id|task_name|project_id)"
)
MAX_ENTRY = 256 * 1024


class Logs:
    def __init__(self, faults):
        self.faults, self.calls = faults, []
        self._limit = RateLimit(SERVICE, "Read requests")
        self._entries = []  # (position, when it can be read, entry)
        self._lock, self._random, self._clock = threading.Lock(), random.Random(0), 0

    def write(self, job_id, task, text, severity="INFO"):
        with self._lock:
            self._clock = max(self._clock + 1, time.time_ns())
            arrival = self._clock + int(self._random.uniform(0.2, 1) * self.faults.log_delay * 1e9)
            entry = {
                "insertId": f"{self._random.getrandbits(56):014x}",
                "logName": f"projects/{PROJECT}/logs/{task}",
                "resource": {
                    "type": "ml_job",
                    "labels": {"job_id": job_id, "task_name": task, "project_id": PROJECT},
                },
                "severity": severity,
                "timestamp": timestamp(self._clock),
                "receiveTimestamp": timestamp(arrival),
            }
            if text and (task == "service" or self._random.random() < 0.5):
                entry["textPayload"] = text
            else:
                entry["jsonPayload"] = {"levelname": severity} | ({"message": text} if text else {})
            for copy in range(2 if self._random.random() < 0.15 else 1):
                self._entries.append(([entry["timestamp"], copy], arrival, entry))

    def list(self, request):
        self._limit.spend(self.faults.log_quota)
        if not request.get("resourceNames"):
            raise ApiError("INVALID_ARGUMENT", "At least one resource name is required.")
        for name in request["resourceNames"]:
            check_project(name.removeprefix("projects/"), SERVICE)
        order, size = request.get("orderBy") or "timestamp asc", int(request.get("pageSize") or 50)
        if order not in ("timestamp asc", "timestamp desc"):
            raise ApiError("INVALID_ARGUMENT", f"Invalid order_by: {order}")
        if not 0 < size <= 1000:
            raise ApiError("INVALID_ARGUMENT", "page_size must be between 0 and 1000.")
        if len(request.get("filter", "")) > 20000:
            raise ApiError("INVALID_ARGUMENT", "The filter is longer than 20000 characters.")
        wanted, last = compile_filter(request.get("filter", ""), FIELDS), page_position(request)
        backwards, now = order.endswith("desc"), time.time_ns()
        with self._lock:
            entries = self._entries[:: -1 if backwards else 1]
        found = [
            (position, entry)
            for position, arrival, entry in entries
            if arrival <= now and (not last or (position < last if backwards else position > last))
            if wanted(entry)
        ]
        if not found:
            return {}
        if len(self.calls) % 5 == 2:  # the search "ran out of time" before it found anything
            return {"nextPageToken": page_token(request, last)}
        reply = {"entries": [entry for _, entry in found[:size]]}
        if len(found) > size:
            reply["nextPageToken"] = page_token(request, found[size - 1][0])
        return reply
