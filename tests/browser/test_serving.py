import asyncio
import os
import subprocess
from urllib.parse import urlsplit

import psutil
from tornado.websocket import WebSocketClosedError

from explorer.app.serve import server
from explorer.bench import driver
from explorer.bench.driver import set_slider, settled
from tests.browser.screen import read


def kernels(process):
    return [
        child
        for child in psutil.Process(process.pid).children()
        if "ipykernel_launcher" in child.cmdline()
    ]


def test_serving_two_visitors(browser, page, model_folder):
    with driver.serving([*driver.DASHBOARD, "--model", str(model_folder)]) as (url, process):
        address = urlsplit(url)
        assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {
            "127.0.0.1"
        }
        for guess in ("", "?token=", "?token=wrong"):
            assert (
                "/login"
                in page.request.get(f"http://{address.netloc}/{guess}", max_redirects=0).headers[
                    "location"
                ]
            )
        assert not kernels(process)

        busy = subprocess.run(
            [*driver.DASHBOARD, "--port", str(address.port)],
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (busy.returncode, f"port {address.port} is in use" in busy.stderr) == (2, True)

        page.goto(url)
        first = kernels(process)
        other = browser.new_context().new_page()
        other.goto(url)
        settled(page)
        set_slider(page, "Sinks", 9)
        settled(page, "s.run.sinks === 9")
        settled(other)
        assert read(other, "s.run.sinks") == 4
        for path in ("voila/files/Sink Explorer.ipynb", f"voila/files/{model_folder}/config.json"):
            assert page.request.get(f"http://{address.netloc}/{path}").status in (403, 404)

        [second] = set(kernels(process)) - set(first)
        other.close(run_before_unload=True)
        assert not psutil.wait_procs([second], timeout=30)[1]
        left = psutil.Process(process.pid).children(recursive=True)
        assert kernels(process) == first
    assert process.returncode == 0
    assert not psutil.wait_procs(left, timeout=10)[1]
    other.context.close()


def test_behind_a_path_proxy_and_with_a_macs_long_temporary_folder(page, model_folder, tmp_path):
    (long := tmp_path / ("T" * 48)).mkdir()
    command = [*driver.DASHBOARD, "--model", str(model_folder), "--base-url", "user/me/sinks"]
    paths = set()
    page.on("request", lambda x: x.url.startswith("http://127") and paths.add(urlsplit(x.url).path))
    page.on("websocket", lambda socket: paths.add(urlsplit(socket.url).path))
    with driver.serving(command, env=os.environ | {"TMPDIR": str(long)}) as (url, _):
        page.goto(url)
        settled(page, "s.step.index === 199")
        assert {path for path in paths if not path.startswith("/user/me/sinks/")} == set()
        script = next(path for path in paths if path.endswith("voila.js"))
        stripped = f"http://{urlsplit(url).netloc}{script.removeprefix('/user/me/sinks')}"
        assert "javascript" in page.request.get(stripped).headers["content-type"]


def test_a_tab_that_closes_during_a_write_is_not_reported_but_other_faults_are(caplog):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(server._report_fault)
    for fault in (WebSocketClosedError(), KeyError()):
        loop.create_future().set_exception(fault)  # and nobody awaits it
    loop.close()
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]
