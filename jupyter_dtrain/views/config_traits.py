"""Declares a trait for each flag of submit, as in `%config DTrain.nodes = 2`. A submit checks the values."""

from __future__ import annotations

from collections.abc import Iterable

import traitlets
from traitlets.config import Config, Configurable

from ..spec.flags import Flag
from ..spec.layers import SUBMIT_FLAGS


def _traits(flags: Iterable[Flag]) -> dict[str, traitlets.Any]:
    return {
        name: traitlets.Any(help=flag.help).tag(config=True)
        for flag in flags
        for name in {flag.field, flag.name.replace("-", "_")} - {"as"}
    }


class DTrain(Configurable):
    """Holds defaults for the flags of %%dtrain submit. Set a default to None to remove it."""

    vars().update(_traits(SUBMIT_FLAGS.values()))

    def update_config(self, config: Config) -> None:
        # Finding the backends takes a while, so do it only if some name is not a common flag.
        if config.get("DTrain", {}).keys() - self.trait_names():
            from ..backends import all_flags

            self.add_traits(**_traits(all_flags().values()))
        super().update_config(config)
