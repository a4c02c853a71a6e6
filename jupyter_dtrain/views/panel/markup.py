"""Renders a review as HTML. A widget's HTML is not sanitised, so every text is escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from .review import Review

# Stops JupyterLab from treating keys pressed on a dropdown or a button as notebook shortcuts.
_KEEP_KEYS = (
    "this.closest('.dtrain-panel').addEventListener('focusin', ({target}) => "
    "target.toggleAttribute('data-lm-suppress-shortcuts', !target.matches(':read-write')))"
)
# Uses `execCommand`, since a page served over plain HTTP has no `navigator.clipboard`.
_COPY = (
    "this.previousElementSibling.select(); "
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Copy'; this.focus()"
)


def style() -> str:
    return f'<style onload="{_KEEP_KEYS}">{(files(__package__) / "panel.css").read_text()}</style>'


def summary(review: Review, variable: str | None) -> str:
    if review.problems:
        return f'<div role="alert">{_list("dtrain-panel-wrong", "✕", review.problems)}</div>'
    totals = "".join(f"<div><dt>{name}</dt><dd>{total:,}</dd></div>" for name, total in review.totals.items())
    notes = list(review.notes)
    if review.assumed_framework:
        notes.append(f"Shown for {review.assumed_framework}. The job's framework is inferred from its cell.")
    if variable:
        notes.append(f"%%dtrain submit --spec {variable} takes what the panel shows at that moment.")
    return (
        f'<dl class="dtrain-panel-totals">{totals}</dl>'
        '<div class="dtrain-panel-line">'
        f'<textarea readonly aria-label="The line for your cell">{escape(review.line)}</textarea>'
        f'<button class="jupyter-button" onclick="{_COPY}">Copy</button></div>'
        + _list("dtrain-panel-warning", "Warning:", review.warnings)
        + _list("dtrain-panel-hint", "", notes)
    )


def request(review: Review) -> str:
    text = review.request or "There is none until the job is valid."
    return f'<pre class="dtrain-panel-request" tabindex="0" aria-label="The request">{escape(text)}</pre>'


def message(text: str, *, wrong: bool = False) -> str:
    style, sign = ("dtrain-panel-wrong", "✕") if wrong else ("", "✓")
    return f'<div role="alert">{_list(style, sign, [text])}</div>'


def hint(text: str) -> str:
    return f'<div class="dtrain-panel-hint">{escape(text)}</div>'


def _list(style: str, sign: str, texts: Iterable[str]) -> str:
    return "".join(
        f'<div class="dtrain-panel-remark {style}">{escape(f"{sign} {text}".strip())}</div>' for text in texts
    )
