"""Implements `panel`, a form for choosing a backend, pools and accelerators.

`draft`, `machine_picker`, `review` and `profiles` are the model. The other modules are its widgets.
"""

from __future__ import annotations

from ... import context
from ...errors import Refused
from ..parsing.arguments import Command
from ..session import Session


def run_panel(session: Session, command: Command) -> None:
    if not context.in_kernel():
        raise Refused(
            "The panel needs a notebook. Run %dtrain panel in one, or try flags here with submit --dry-run."
        )
    from IPython.display import display

    from .form import Form

    name = command.flags.get("name")
    form = session.namespace.get(name) if name else None
    # Run All must not put the choices back to their defaults just before the job is submitted.
    if isinstance(form, Form) and form.start == command.flags:
        form.refresh()
    else:
        form = Form(command.flags, session.namespace)
    if name:
        session.namespace[name] = form
    display(form.widget)
