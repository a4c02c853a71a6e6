"""Names the parts of a bundle that describe its program, and reads the bundle's manifest."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

MANIFEST = "manifest.json"
ENTROPY = "entropy.json"  # the state of generators that the notebook never seeded
VALUES = "values"  # the folder of pickled variables
CALL = "<call>"  # a name in angle brackets is loaded for its effect, and never bound
RETURNED = "return"  # the variable that holds what a submitted function returned


def read_manifest(bundle: Path) -> Any:
    return json.loads((bundle / MANIFEST).read_bytes())
