"""Formats a job's plan as the text that --dry-run prints."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence

from ...backends.base import Request
from ...card import format_limit
from ...submission.plan import Plan


def describe(plan: Plan) -> str:
    launch, spec, grid = plan.launch, plan.config.spec, plan.captured.grid
    facts = {
        "name": plan.name,
        "backend": spec.backend,
        "framework": launch.framework + ("" if spec.framework else " (inferred)"),
        "shape": plan.shape,
        "distribute": _distribution(plan),
        "timeout": launch.timeout and format_limit(launch.timeout),
        "arguments": " ".join(plan.config.arguments),
        "setup": "; ".join(launch.setup),
        "variables": " ".join(f"{name}={value}" for name, value in launch.env.items()),
        "secrets": ", ".join(launch.masked_names),
        "pulls": ", ".join(spec.pull),
    }
    sections = {
        "Dry run: nothing was launched": [f"{fact:<10} {value}" for fact, value in facts.items() if value],
        f"Trials, {plan.config.control.at_once} at a time": [
            f"{number:<4}" + ", ".join(map("=".join, grid.values_as_text(number)))
            for number in range(len(grid.points))
        ],
        "What travels": plan.receipt(),
        "Notes": plan.notes,
        "Warnings": plan.warnings,
        f"Request to the {spec.backend} backend{', for each trial' * bool(grid.points)}": [
            request_text(plan.request)
        ],
    }
    return _joined(sections)


def _distribution(plan: Plan) -> str:
    if plan.launch.distributed:
        return f"yes, each batch is shared among {plan.launch.world_size} ranks"
    return plan.why_not_distributed and f"no, since {plan.why_not_distributed}"


def describe_cluster(backend: str, request: Request) -> str:
    section = _joined({f"Request to the {backend} backend": [request_text(request)]})
    return f"Dry run: nothing was created\n\n{section}"


def request_text(request: Request) -> str:
    public = {key: value for key, value in request.items() if not key.startswith("_")}
    return json.dumps(public, indent=2, ensure_ascii=False)


def _joined(sections: Mapping[str, Sequence[str]]) -> str:
    return "\n\n".join(
        title + "\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items() if lines
    )
