"""Headless Chromium, which can reach nothing but this machine."""

import shutil
from contextlib import contextmanager

import pytest

_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=path, args=[_ONLY_LOOPBACK, "--disable-quic"]
        )
        yield browser
        browser.close()


@contextmanager
def quiet_page(browser, **options):
    """It fails if the page opens a dialog, throws, or breaks its security policy."""
    page, incidents = browser.new_page(viewport={"width": 1500, "height": 860}, **options), []
    page.set_default_timeout(120_000)
    page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", incidents.append)
    page.on("console", lambda line: "Security Policy" in line.text and incidents.append(line.text))
    yield page
    page.close()
    assert not incidents
