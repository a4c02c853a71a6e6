"""Checks and summarises a draft by a dry run of an empty cell, so that the panel has no rules of its own."""

from __future__ import annotations

import dataclasses
import shlex
from dataclasses import dataclass, field

from ... import context
from ...backends import PlanInput
from ...capture import Cell
from ...errors import DTrainError, Refused
from ...runtime.protocol.environment import looks_secret
from ...spec import Pool
from ...spec.layers import Layer
from ...store.store import JobStore
from ...submission.config import JobConfig, make_config
from ...submission.plan import make_plan
from ..output.dry_run import request_text
from ..parsing.arguments import is_flag
from .draft import Draft, Flags


@dataclass(frozen=True)
class Review:
    """Holds a draft's summary. An invalid draft gets only `problems`, since a typo may expose a secret."""

    problems: tuple[str, ...] = ()
    line: str = ""
    totals: dict[str, int] = field(default_factory=dict)
    assumed_framework: str = ""  # set if the job's framework will be inferred from the cell
    pools: tuple[Pool, ...] = ()  # with the backend's defaults filled in
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    request: str = ""


def review(draft: Draft) -> Review:
    flags = draft.flags()
    problems = [*draft.unwritable(), *_secrets_in(flags)]
    given = Layer({**flags, "dry-run": True})
    try:
        return _plan(make_config(given, (), draft.namespace, problems), flags)
    except Refused as error:
        return Review(tuple(error.problems))
    except DTrainError as error:
        return Review((str(error),))
    except Exception as error:  # an error raised in a widget's callback would never be shown
        return Review((f"The {draft.backend} backend can't plan this job: {type(error).__name__}: {error}",))


def line_for(flags: Flags) -> str:
    words = ["%%dtrain", "submit"]
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--{name}=false")
            else:  # single quotes stop the magic's expansion, as they do a shell's
                words.append(f"--{name}{'=' if is_flag(value) else ' '}{shlex.quote(value)}")
    return " ".join(words)


def _secrets_in(flags: Flags) -> list[str]:
    lines = flags.get("env")
    assignments = [line.partition("=") for line in lines] if isinstance(lines, list) else []
    return [
        f"--env: {name} looks like a secret, which the line or a profile would keep. "
        "Set it in the kernel, and name it under --secret."
        for name, _, value in assignments
        if looks_secret(name, value)
    ]


def _plan(config: JobConfig, flags: Flags) -> Review:
    serves = any(pool.role in ("parameter-server", "evaluator") for pool in config.pools)
    assumed = "" if config.spec.framework else "tensorflow" if serves else "torch"
    # Omit the variables and files to ship: they depend on the cell, and are slow to gather.
    spec = config.spec.replace(framework=assumed or config.spec.framework, pull=(), capture=(), include=())
    plan = make_plan(JobStore(), Cell(""), dataclasses.replace(config, spec=spec), context.origin(), {})
    accelerators = [(pool.replicas, pool.accelerator) for pool in config.pools if pool.accelerator]
    gpus = sum(replicas * each.gpus for replicas, each in accelerators)
    chips = sum(replicas * each.count for replicas, each in accelerators) - gpus
    totals = {
        # A TPU slice is one replica on many hosts, and a reducer is a machine without an agent.
        "Nodes": max(len(plan.launch.nodes), sum(pool.replicas for pool in config.pools)),
        **({"TPUs": chips} if chips else {"GPUs": gpus}),
        "World size": plan.launch.world_size,
    }
    plan_notes = config.backend.plan_notes(
        PlanInput(plan.name, spec, config.pools, plan.launch, dry_run=True)
    )
    return Review(
        line=line_for(flags),
        totals=totals,
        assumed_framework=assumed,
        pools=config.pools,
        notes=plan.notes,
        warnings=plan_notes.warnings,
        request=request_text(plan.request),
    )
