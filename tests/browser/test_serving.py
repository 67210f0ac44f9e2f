import asyncio
import os
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
import pytest
from tornado.websocket import WebSocketClosedError

from explorer.app.serve import audience, server
from explorer.bench import driver
from explorer.bench.driver import set_slider, settled
from tests.browser.screen import read


def kernels(process):
    return [
        child
        for child in psutil.Process(process.pid).children()
        if "ipykernel_launcher" in child.cmdline()
    ]


def is_shared(kernel):
    """What that kernel makes of its environment."""
    environment = kernel.environ()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", environment)
        return audience.others_can_reach()


def test_serving_two_visitors(browser, page, model_folder, tmp_path):
    os.mkfifo(told := tmp_path / "told")
    (opener := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$@" > "{told}"\n')
    opener.chmod(0o700)
    command = [part for part in driver.DASHBOARD if part != "--no-browser"]
    command += ["--model", str(model_folder)]
    with driver.serving(command, env=os.environ | {"BROWSER": str(opener)}) as (url, process):
        address, opened = urlsplit(url), told.read_text().strip()
        token, redirect = url.partition("token=")[2], Path(unquote(urlsplit(opened).path))
        assert token not in opened
        assert redirect.stat().st_mode & 0o077 == 0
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

        page.goto(opened)
        page.wait_for_url("http://127.0.0.1:*/**")
        first = kernels(process)
        proxied = browser.new_context(extra_http_headers={"X-Forwarded-For": "192.0.2.1"})
        other = proxied.new_page()
        other.goto(url)
        settled(page)
        set_slider(page, "Sinks", 9)
        settled(page, "s.run.sinks === 9")
        settled(other)
        assert read(other, "s.run.sinks") == 4
        for path in ("voila/files/Sink Explorer.ipynb", f"voila/files/{model_folder}/config.json"):
            assert page.request.get(f"http://{address.netloc}/{path}").status in (403, 404)

        [second] = set(kernels(process)) - set(first)
        assert [is_shared(kernel) for kernel in (*first, second)] == [False, True]
        ours = psutil.Process(process.pid)
        assert not [x for x in (ours, *ours.children(True)) if token in " ".join(x.cmdline())]
        other.close(run_before_unload=True)
        assert not psutil.wait_procs([second], timeout=30)[1]
        left = psutil.Process(process.pid).children(recursive=True)
        assert kernels(process) == first
    assert process.returncode == 0
    assert not psutil.wait_procs(left, timeout=10)[1]
    assert not redirect.exists()
    proxied.close()


def test_behind_a_path_proxy_and_with_a_macs_long_temporary_folder(page, model_folder, tmp_path):
    (long := tmp_path / ("T" * 48)).mkdir()
    command = [*driver.DASHBOARD, "--model", str(model_folder), "--base-url", "user/me/sinks"]
    paths = set()
    page.on("request", lambda x: x.url.startswith("http://127") and paths.add(urlsplit(x.url).path))
    page.on("websocket", lambda socket: paths.add(urlsplit(socket.url).path))
    own = {"TMPDIR": str(long), "SINK_EXPLORER_TOKEN": "a & b"}
    with driver.serving(command, env=os.environ | own) as (url, process):
        assert url.endswith("token=a%20%26%20b")
        page.goto(url)
        settled(page, "s.step.index === 199")
        assert is_shared(*kernels(process))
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
