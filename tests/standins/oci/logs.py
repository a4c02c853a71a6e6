"""Logging's search. Each record turns up after a delay of its own, so they arrive out of order."""

import random
import re
import time
import uuid
from datetime import datetime

from .protocol import COMPARTMENT, LOG, LOG_GROUP, Reply, invalid, not_found, page_of, timestamp

ROUTES = [
    ("POST", r"/20190909/search", "search_logs"),
    ("GET", r"/20200531/logGroups/([^/]+)", "get_log_group"),
    ("GET", r"/20200531/logGroups/([^/]+)/logs/([^/]+)", "get_log"),
]


class Logs:
    def __init__(self, faults):
        self._faults, self.records = faults, {LOG: []}

    def add(self, log, run, text, severity):
        now, stream = time.time(), "stderr" if severity == "ERROR" else "stdout"
        content = {
            "id": str(uuid.uuid4()),
            "time": timestamp(now),
            "source": f"/{run}",
            "data": {"message": text},
        }
        content["type"] = f"com.oraclecloud.datascience.jobrun.{stream}"
        self.records[log].append((now, now + random.uniform(0, self._faults.log_delay), content))

    def get_log_group(self, call, group):
        if group != LOG_GROUP:
            raise not_found()
        return Reply({"id": group, "compartmentId": COMPARTMENT, "displayName": "jobs"})

    def get_log(self, call, group, log):
        if group != LOG_GROUP or log not in self.records:
            raise not_found()
        return Reply({"id": log, "logGroupId": group, "compartmentId": COMPARTMENT, "logType": "CUSTOM"})

    def search_logs(self, call):
        body = call.json()
        start, end = (datetime.fromisoformat(body[key]).timestamp() for key in ("timeStart", "timeEnd"))
        if not 0 < end - start <= 14 * 86400 or int(call.query.get("limit", 100)) > 1000:
            raise invalid("A search covers at most 14 days and 1000 records")
        scope, *steps = (step.strip() for step in body["searchQuery"].split("|"))
        if not (scope := re.fullmatch(r"""(?i:search) ["']([^/]+)(?:/([^/]+))?(?:/([^/]+))?["']""", scope)):
            raise invalid("Invalid search query")
        if (
            scope[1] != COMPARTMENT
            or scope[2] not in (None, LOG_GROUP)
            or scope[3] not in (None, *self.records)
        ):
            raise not_found()
        found = [
            (written, content)
            for log in ([scope[3]] if scope[3] else list(self.records))
            for written, visible, content in sorted(self.records[log], key=lambda record: record[1])
            if start <= written <= end and visible <= time.time()
        ]
        for step in steps:
            if match := re.fullmatch(r"(?i:where )?source ?= ?'(.*)'", step):
                pattern = re.escape(match[1]).replace(r"\*", ".*")
                found = [each for each in found if re.fullmatch(pattern, each[1]["source"])]
            elif match := re.fullmatch(r"sort by datetime(?: (asc|desc))?", step.lower()):
                found.sort(key=lambda each: each[0], reverse=match[1] == "desc")
            else:
                raise invalid(f"Invalid search query at: {step}")
        results = [{"data": {"datetime": int(at * 1000), "logContent": content}} for at, content in found]
        reply = page_of(results, {"limit": 100, **call.query}, most=1000)
        reply.body = {"results": reply.body, "summary": {"resultCount": len(reply.body)}}
        return reply
