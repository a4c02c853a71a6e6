"""Implements `cluster up`, `list`, `status` and `down`."""

from __future__ import annotations

import dataclasses
import functools
import json
import sys

from ... import backends
from ...backends import Cluster
from ...backends.base import ProgressFn, SupportsClusters
from ...client import backend_calls
from ...client.backend_config import BackendConfig, make_backend_config
from ...errors import Interrupted, Refused
from ...spec.flags import convert_all
from ...spec.layers import Layer
from ...spec.values import suggest
from ...store.known_clusters import KnownEndpoint
from ...submission.config import make_config
from ...wording import table
from ..output import dry_run
from ..parsing.arguments import Command
from ..parsing.grammar import CLUSTER_ACTIONS, CLUSTER_SHAPE, VERBS
from ..session import Session


def run_cluster(session: Session, command: Command) -> None:
    action, name = _action_and_name(session, command)
    own = {"json": command.flags.pop("json", None)}
    as_json = convert_all(VERBS["cluster"].flags, own, command.problems).get("json", False)
    if action == "up":
        _up(session, command, name, as_json)
        return
    command.problems += [
        f"--{key} is only for `cluster up`." for key in command.flags if key in CLUSTER_SHAPE
    ]
    session.include_remote_jobs(command.flags, command.problems)
    Refused.raise_for(command.problems)
    config = session.backend_config
    assert config
    endpoint = _endpoint_of(config)
    name = None if action == "list" else _named(session, config, action, name)
    if name and action == "down":
        backend_calls.for_endpoint(endpoint, "cluster_down", name, progress=_progress_printer(name))
        print(f"Cluster {name} is down.")
        return
    found = backend_calls.for_endpoint(endpoint, "clusters", name)
    (endpoint.remember if found else endpoint.forget)(session.store)  # the sidebar lists known endpoints
    if name:
        _show(found[0], as_json)
    else:
        _list(found, as_json)


def _backend_of(config: BackendConfig) -> SupportsClusters:
    """Returns the chosen backend. Raises `Refused` if it has no clusters."""
    if isinstance(config.backend, SupportsClusters):
        return config.backend
    others = [name for name, backend in backends.loadable().items() if issubclass(backend, SupportsClusters)]
    raise Refused(
        f"The {config.spec.backend} backend keeps no clusters. Add --backend {' or '.join(others)}."
    )


def _endpoint_of(config: BackendConfig) -> KnownEndpoint:
    options = _backend_of(config).cluster_options(config.options)
    return KnownEndpoint(config.spec.backend, config.backend_class, options)


def _action_and_name(session: Session, command: Command) -> tuple[str, str | None]:
    action, *names = [str(word) for word in command.words] or [""]
    if action not in CLUSTER_ACTIONS:
        start = f"cluster has no action `{action}`." if action else "Say what to do."
        usage = f" Write {session.command} cluster {VERBS['cluster'].words}"
        raise Refused(start + (suggest(action, CLUSTER_ACTIONS) or usage))
    if len(names) > (action != "list"):
        command.problems.append(f"cluster {action} has no use for `{names[-1]}`.")
    if not names and command.dropped and action == "down":  # never default to a profile's cluster
        command.problems.append("An expansion is None or empty. Say which cluster to bring down.")
    return action, names[0] if names else None


def _named(session: Session, config: BackendConfig, action: str, name: str | None) -> str:
    if found := name or config.options.get("cluster"):
        return str(found)
    raise Refused(f"Name the cluster, as in `{session.command} cluster {action} trainers`.")


def _up(session: Session, command: Command, name: str | None, as_json: bool) -> None:
    flags = Layer(command.flags)
    _backend_of(make_backend_config(flags, session.namespace, list(command.problems)))
    config = make_config(flags, (), session.namespace, command.problems)
    name = _named(session, config, "up", name)
    request = _backend_of(config).plan_cluster(name, config.spec, config.pools)
    if config.control.dry_run:
        print(dry_run.describe_cluster(config.spec.backend, request))
        return
    endpoint, progress = _endpoint_of(config), _progress_printer(name)

    def report(text: str) -> None:
        endpoint.remember(session.store)  # at once, since an interrupt leaves the cluster coming up
        progress(text)

    arguments = (request, config.variables.secrets, config.control.waits(by_default=True))
    try:
        cluster = backend_calls.call(
            config.backend_class, config.options, "cluster_up", *arguments, progress=report
        )
    except KeyboardInterrupt:
        raise Interrupted(
            f"Cluster {name} may still come up. To remove it: {session.command} cluster down {name} "
            f"--backend {config.spec.backend}"
        ) from None
    endpoint.remember(session.store)
    _show(cluster, as_json)


def _progress_printer(name: str) -> ProgressFn:
    """Returns a callback that prints each new message on its own line, so that a log keeps them all."""

    @functools.lru_cache(maxsize=1)
    def report(message: str) -> None:
        if message:
            print(f"Cluster {name}: {message}", file=sys.stderr, flush=True)

    return report


def _list(found: list[Cluster], as_json: bool) -> None:
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, found)), indent=2))
    elif found:
        rows = [(each.name, each.state, each.shape, each.activity or each.link) for each in found]
        print(table([("NAME", "STATE", "SHAPE", ""), *rows]))
    else:
        print("There are no clusters.")


def _show(cluster: Cluster, as_json: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(cluster), indent=2))
        return
    ending = f": {cluster.activity}" if cluster.activity else "."
    print(f"Cluster {cluster.name} is {cluster.state}{ending}")
    nodes = [("node", each) for each in cluster.nodes]
    for fact, value in [("shape", cluster.shape), ("dashboard", cluster.link), *nodes]:
        if value:
            print(f"  {fact:<11}{value}")
