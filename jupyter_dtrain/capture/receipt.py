"""Builds the receipt, which lists what travels, how large each item is and why, and what was held back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..runtime.graph.load_order import NamedValue
from ..spec.values import format_size
from .collector import Collector

_MAX_LINES = 30  # for one kind of item


@dataclass(frozen=True)
class ReceiptItem:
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
    items: tuple[ReceiptItem, ...]
    held_back: tuple[str, ...]

    @classmethod
    def of(cls, collector: Collector, sizes: Mapping[str, int], process: Mapping[str, Any]) -> Receipt:
        items = [_item(name, size, collector.values.entries[name]) for name, size in sizes.items()]
        for group in collector.files.groups:
            kind = "module" if group.is_code else "file"
            items.append(ReceiptItem(kind, group.name, group.size, group.why, group.files))
        items += [ReceiptItem("variable", f"${name}") for name in process["env"]]
        items += [
            ReceiptItem("variable", f"${each.name}", why=each.why) for each in collector.findings.passed
        ]
        for library, kind, value in (*process["early_settings"], *process["settings"]):
            items.append(ReceiptItem("setting", f"{library}.{value[0]}" if kind == "call" else kind))
        return cls(tuple(items), tuple(dict.fromkeys(collector.findings.held_back)))

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def size_refusal(self, limit: int) -> str:
        largest = sorted(self.items, key=lambda item: -item.size)[:5]
        listed = "".join(f"\n  {item.line()}" for item in largest if item.size * 100 >= self.size)
        return (
            f"At least {format_size(self.size)} would travel, and --max-size is {format_size(limit)}:"
            f"{listed}\nPut large data in a file, send it with --data PATH=URI and load it inside the cell. "
            "Or leave files out with --exclude, or raise --max-size."
        )

    def lines(self) -> list[str]:
        lines = []
        for kind in ("value", "class", "function", "module", "file", "variable", "setting"):
            items = sorted((item for item in self.items if item.kind == kind), key=lambda item: -item.size)
            lines += [item.line() for item in items[:_MAX_LINES]]
            if rest := items[_MAX_LINES:]:
                lines.append(
                    ReceiptItem(kind, f"and {len(rest):,} more", sum(item.size for item in rest)).line()
                )
        if imports := [item.name for item in self.items if item.kind == "import"]:
            lines.append(ReceiptItem("import", ", ".join(imports)).line())
        return lines + [f"{'held back':<18}  {reason}" for reason in self.held_back]

    def summary(self) -> str:
        counts = Counter[str]()
        for item in self.items:
            counts[item.kind] += item.count if item.kind == "file" else 1
        plurals = {kind: f"{kind}s" for kind in ("value", "class", "function", "module", "file")}
        plurals["class"] = "classes"
        present = {kind: counts[kind] for kind in plurals if counts[kind]}
        parts = [f"{count:,} {kind if count == 1 else plurals[kind]}" for kind, count in present.items()]
        shipped = f"{', '.join(parts)} ({format_size(self.size)})" if parts else "only the code"
        return shipped + (f"; {len(self.held_back)} held back" if self.held_back else "")


def _item(name: str, size: int, entry: NamedValue) -> ReceiptItem:
    kind = {"function": "function", "_lru_cache_wrapper": "function"}.get(type(entry.value).__name__, "value")
    kind = "class" if issubclass(type(entry.value), type) else kind
    is_imported = kind != "value" and entry.value.__module__ != "__main__"
    if is_imported or issubclass(type(entry.value), ModuleType):
        return ReceiptItem("import", name, size)
    return ReceiptItem(kind, name.strip("<>"), size, " ← ".join(entry.why))
