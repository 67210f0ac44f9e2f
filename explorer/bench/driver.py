"""Starts the dashboard and drives it in Chromium, for the benchmark and the browser tests."""

import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STORE = "document.querySelector('.sx-page')?.store"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
DASHBOARD = [sys.executable, "-m", "explorer.cli", "--no-browser", "--port", "0"]


@contextmanager
def serving(command: list[str], **options: Any) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Run a command that prints an address with a token, and stop it as Ctrl-C would."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            found = (re.search(r"http://127\S+token=\S+", line) for line in process.stdout or ())
            address = next(filter(None, found), None)
            if address is None:
                raise ValueError(f"{command[0]} ended without printing an address")
            yield address[0], process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()  # if it is still there, leaving the block would wait for ever


@contextmanager
def chromium() -> Iterator[Any]:
    """The Chromium on the PATH, or else Playwright's own."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError as error:
        raise ValueError("this needs Chromium and Playwright: pip install playwright") from error
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


def until(page: Any, condition: str, seconds: float = 90) -> None:
    """Wait for a JavaScript condition on `s`, the page's store."""
    test = f"() => {{ const s = {STORE}; return s?.status && ({condition}); }}"
    page.wait_for_function(test, timeout=1000 * seconds)


def settled(page: Any, condition: str = "true") -> None:
    """Wait until what the page has painted is current, and `condition` holds."""
    current = "s.run && !s.status.stale && !s.status.activity && s.painted"
    until(page, f"{current} && ({condition})")


def number_of(page: Any, slider: str) -> Any:
    return page.get_by_label(f"{slider}, as a number", exact=True)


def set_slider(page: Any, name: str, value: object) -> None:
    number_of(page, name).fill(str(value))
    number_of(page, name).press("Enter")


def press(page: Any, name: str) -> None:
    page.locator(".sx-root").get_by_role("button", name=name, exact=True).click()


def choose(page: Any, name: str, option: str) -> None:
    page.get_by_role("combobox", name=name, exact=True).select_option(label=option)
