"""What travels, how large each item is and why, and what was held back."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..spec.values import format_size

_MOST_LINES = 30  # of one kind


@dataclass(frozen=True)
class Item:
    kind: str  # "value", "function", "class", "import", "module", "file", "variable" or "setting"
    name: str
    size: int = 0
    why: str = ""
    count: int = 1

    def line(self) -> str:
        size = format_size(self.size) if self.size else ""
        files = f" ({self.count:,} files)" if self.count > 1 else ""
        return f"{self.kind:<8} {size:>9}  {self.name}{files}" + (f" ← {self.why}" if self.why else "")


@dataclass(frozen=True)
class Receipt:
    items: tuple[Item, ...]
    held_back: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def largest(self, count: int) -> list[Item]:
        return sorted(self.items, key=lambda item: -item.size)[:count]

    def lines(self) -> list[str]:
        lines = []
        for kind in ("value", "class", "function", "module", "file", "variable", "setting"):
            items = sorted((item for item in self.items if item.kind == kind), key=lambda item: -item.size)
            lines += [item.line() for item in items[:_MOST_LINES]]
            if rest := items[_MOST_LINES:]:
                lines.append(Item(kind, f"and {len(rest):,} more", sum(item.size for item in rest)).line())
        if imports := [item.name for item in self.items if item.kind == "import"]:
            lines.append(Item("import", ", ".join(imports)).line())
        return lines + [f"{'held back':<18}  {reason}" for reason in self.held_back]

    def summary(self) -> str:
        counts = Counter[str]()
        for item in self.items:
            counts[item.kind] += item.count if item.kind == "file" else 1
        plurals = {
            "value": "values",
            "class": "classes",
            "function": "functions",
            "module": "modules",
            "file": "files",
        }
        parts = [
            f"{counts[one]:,} {one if counts[one] == 1 else many}"
            for one, many in plurals.items()
            if counts[one]
        ]
        shipped = f"{', '.join(parts)} ({format_size(self.size)})" if parts else "only the code"
        return shipped + (f"; {len(self.held_back)} held back" if self.held_back else "")
