"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

import pytest

# The headless shell costs less, since it draws no window around each page.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def chromium():
    """Yields a headless browser, or skips the test if there is none."""
    executable = next(filter(None, map(shutil.which, _NAMES)), None)
    if executable is None:
        pytest.skip("needs Chromium: sudo apt-get install chromium-headless-shell")
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        yield browser
