"""The card: the snapshot of a job or a sweep, drawn in HTML or text. `live` keeps one up to date."""

from .content.phrases import format_duration, format_limit
from .mime import MIME_TYPE, mime_bundle
from .render import render_html, render_text

__all__ = ["MIME_TYPE", "format_duration", "format_limit", "mime_bundle", "render_html", "render_text"]
