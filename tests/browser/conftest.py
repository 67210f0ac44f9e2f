from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from explorer.bench import driver
from tests.browser.notebook import Notebook, serving_lab

pytest.register_assert_rewrite("tests.browser.screen")
expect.set_options(timeout=30_000)


def pytest_itemcollected(item):
    if not item.get_closest_marker("main_path"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="package")
def browser():
    with driver.chromium() as browser:
        yield browser


@contextmanager
def own_page(browser):
    """A page that can reach this machine only, with a list of the errors in our scripts."""
    with browser.new_context(viewport={"width": 1440, "height": 900}, has_touch=True) as context:
        context.route(
            lambda url: url.startswith("http") and "//127.0.0.1:" not in url,
            lambda route: route.abort(),
        )
        page, errors = context.new_page(), []

        def note(error):
            if "blob:" in error.stack or "file:" in error.stack:
                errors.append(error.stack)

        page.on("pageerror", note)
        yield page, errors
        page.goto("about:blank")


@pytest.fixture
def page(browser):
    with own_page(browser) as (page, errors):
        yield page
    assert not errors


@pytest.fixture(scope="package")
def shared_notebook(browser, tmp_path_factory):
    with serving_lab(tmp_path_factory.mktemp("lab")) as url, own_page(browser) as (page, errors):
        yield Notebook(page, url), errors


@pytest.fixture
def lab(shared_notebook):
    notebook, errors = shared_notebook
    errors.clear()
    yield notebook
    notebook.write("")
    notebook.page.set_viewport_size({"width": 1440, "height": 900})
    notebook.page.evaluate("localStorage.removeItem('sink-explorer theme')")
    assert not errors
