"""Renders the snapshot of a job or a sweep as a card, in HTML, text or JSON. `live` keeps one up to date."""

from .content.phrases import format_duration, format_limit, split_line
from .render import MIME_TYPE, mime_bundle, render_html, render_text

__all__ = [
    "MIME_TYPE",
    "format_duration",
    "format_limit",
    "mime_bundle",
    "render_html",
    "render_text",
    "split_line",
]
