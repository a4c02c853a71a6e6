"""Holds what the parts of one agent share."""

from __future__ import annotations

from typing import NamedTuple

from ..protocol.agent_args import AgentArgs
from ..protocol.events import EventWriter
from ..protocol.launch import Launch
from ..setup.workspace import Workspace
from ..system.log_masking import Masker
from ..system.processes import Processes


class NodeContext(NamedTuple):
    launch: Launch
    args: AgentArgs
    workspace: Workspace
    processes: Processes
    events: EventWriter
    masker: Masker
