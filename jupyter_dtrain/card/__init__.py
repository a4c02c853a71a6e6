"""The card: a job's snapshot drawn in HTML or text. `live` keeps one up to date."""

from .html import render_html
from .mime import MIME_TYPE, mime_bundle
from .phrases import format_duration
from .text import render_text

__all__ = ["MIME_TYPE", "format_duration", "mime_bundle", "render_html", "render_text"]
