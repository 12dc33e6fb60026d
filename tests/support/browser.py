"""Headless Chromium, for the viewer's tests and benchmarks."""

import shutil
from contextlib import contextmanager

import pytest

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--no-first-run"])
        try:
            yield browser
        finally:
            browser.close()
