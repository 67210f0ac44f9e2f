import json
import os
import subprocess
import sys

import pytest

from explorer import bundle
from explorer.bench import driver


@pytest.fixture(scope="package")
def browser():
    with driver.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that can reach this machine only, and fails its test on any error in our scripts."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.route(
            lambda url: url.startswith("http") and "//127.0.0.1:" not in url,
            lambda route: route.abort(),
        )
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
        page.goto("about:blank")
        assert not [stack for stack in errors if "blob:" in stack or "file:" in stack]


@pytest.fixture(scope="package")
def voila():
    with driver.serving(driver.DASHBOARD) as (url, _):
        yield url


@pytest.fixture
def lab(tmp_path):
    notebook = json.loads(bundle.DASHBOARD.read_text())
    notebook["cells"][0]["source"] = "import explorer as ex\nex.Explorer()"
    (tmp_path / "try.ipynb").write_text(json.dumps(notebook))
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=18866",
        "-y",
    ]
    command += [
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
    ]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    homes = {
        name: str(tmp_path / ".home") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")
    }
    with driver.serving(
        command, cwd=tmp_path, env=os.environ | homes, stderr=subprocess.STDOUT
    ) as (url, _):
        yield url.replace("/lab?", "/lab/tree/try.ipynb?")
