"""Chromium, which can reach only this machine."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

QUIET = "background-networking", "component-update", "sync", "quic"
PATIENCE = 60_000


@contextlib.contextmanager
def open_page(**options):
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1100, "height": 700}, **options)
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


def screenshot(page, name, **options):
    """With SCREENSHOTS=docs, the tests renew the pictures of the docs."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(__file__).parents[1] / folder / f"{name}.png", **options)
