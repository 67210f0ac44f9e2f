"""Serves one notebook with Voilà, behind a token, and nothing else."""

import asyncio
import errno
import html
import logging
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import webbrowser
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jupyter_client.kernelspec import KernelSpecManager
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.netutil import bind_sockets
from tornado.routing import Router
from tornado.web import Application
from tornado.websocket import WebSocketClosedError
from traitlets.config import Config
from voila.app import Voila

from explorer.app.serve import audience

_CONTENT_POLICY = "frame-ancestors 'self'; style-src 'self' 'unsafe-inline'"
_LONGEST_FOLDER = 36  # a socket's path may have 103 bytes on macOS, and Jupyter adds up to 66
_TOKEN_VARIABLE = "SINK_EXPLORER_TOKEN"  # unlike --token, it is hidden from other users
_IDLE_SECONDS = 120  # after which a kernel that has lost its tab is shut down


class _OwnPython(KernelSpecManager):
    """A user's own "python3" kernel may belong to an environment without this package."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


class _Prefixing(Router):
    """Some proxies pass a request on with its whole path, and some take the base URL off."""

    def __init__(self, app: Application, base_url: str) -> None:
        self._app, self._base = app, base_url.rstrip("/")

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate:
        if not f"{request.path}/".startswith(f"{self._base}/"):
            request.path, request.uri = self._base + request.path, f"{self._base}{request.uri}"
        return self._app.find_handler(request, **options)


class _Server(Voila):
    def setup_template_dirs(self) -> None:
        super().setup_template_dirs()
        self.template_paths.insert(0, str(Path(__file__).parent / "template"))

    def listen(self) -> None:
        """As Voilà's, but a busy port is an error and the printed address holds the token."""
        try:
            sockets = bind_sockets(self.port, self.ip)
        except OSError as error:
            shutil.rmtree(self.connection_dir)
            if error.errno == errno.EADDRINUSE:
                raise ValueError(
                    f"port {self.port} is in use; choose another with --port, or 0 for any free one"
                ) from error
            raise ValueError(f"cannot listen on {self.ip}:{self.port}: {error.strerror}") from error
        HTTPServer(_Prefixing(self.app, self.base_url)).add_sockets(sockets)
        host = (
            "127.0.0.1" if self.ip == "0.0.0.0" else f"[{self.ip}]" if ":" in self.ip else self.ip
        )
        url = f"http://{host}:{sockets[0].getsockname()[1]}{self.base_url}"
        url += f"?token={quote(self.token, safe='')}"
        print(f"Sink Explorer is at {url}\nPress Ctrl-C to stop.", flush=True)
        if self.open_browser:
            page = _redirect_page(Path(self.connection_dir), url)
            threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()

        loop = asyncio.get_event_loop()
        loop.set_exception_handler(_report_fault)
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(
                    getattr(signal, name), lambda *_: loop.call_soon_threadsafe(loop.stop)
                )
        try:
            loop.run_forever()
        finally:
            for name in ("SIGINT", "SIGTERM"):  # an impatient second one would orphan the kernels
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            self.stop()


def _redirect_page(private_folder: Path, url: str) -> Path:
    """Write a page that leads to `url`. Other users can read a browser's command line."""
    page, link = private_folder / "open.html", html.escape(url)
    page.touch(0o600)
    page.write_text(
        f'<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="0;url={link}">'
        f'<title>Sink Explorer</title><a href="{link}">Open Sink Explorer</a>',
        encoding="utf-8",
    )
    return page


def _set_xsrf_cookie(request: Any, **_: Any) -> None:
    """Without the cookie, the request by which a closing tab frees its kernel is refused."""
    _ = request.xsrf_token


def _report_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Jupyter awaits none of its writes, so a tab that closes during one prints a traceback."""
    if not isinstance(context.get("exception"), WebSocketClosedError):
        loop.default_exception_handler(context)


def serve(
    notebook: Path, host: str, port: int, token: str | None, open_browser: bool, base_url: str = "/"
) -> None:
    if version("ipywidgets").startswith("7."):  # it comes with the browser's code for version 8
        raise ValueError(
            "the dashboard needs ipywidgets 8: pip install --upgrade ipywidgets. In a notebook, "
            "as in Colab, ex.Explorer() works with the version that you have"
        )
    if not re.fullmatch(r"[\w/@%.~-]*", base_url, re.ASCII):
        raise ValueError(f"--base-url must be a path, such as /user/me/sinks/, not {base_url!r}")
    own = os.environ.pop(_TOKEN_VARIABLE, None)  # which no kernel or browser needs
    token = own if token is None else token
    if token is not None and not token.strip():
        raise ValueError("--token cannot be empty: the dashboard is never served without one")
    if not host.strip():
        raise ValueError("--host cannot be empty; 0.0.0.0 is every address of this machine")
    logging.getLogger("tornado.general").setLevel(logging.ERROR)  # it warns of Jupyter's defaults
    config = Config()
    config.Voila.tornado_settings = {"headers": {"Content-Security-Policy": _CONTENT_POLICY}}
    config.Voila.base_url = f"/{base_url.strip('/')}/".replace("//", "/")
    config.VoilaConfiguration.prelaunch_hook = _set_xsrf_cookie
    config.VoilaConfiguration.kernel_spec_manager_class = _OwnPython
    config.VoilaConfiguration.http_header_envs = audience.PROXY_HEADERS
    config.VoilaConfiguration.file_allowlist = []
    config.VoilaConfiguration.allow_template_override = "NO"
    config.VoilaConfiguration.extension_denylist = ["jupyterlab-plotly"]  # a second plotly.js
    config.MappingKernelManager.cull_idle_timeout = _IDLE_SECONDS
    config.MappingKernelManager.cull_interval = _IDLE_SECONDS // 4
    config.MappingKernelManager.cull_busy = True
    if sys.platform != "win32":
        config.KernelManager.transport = "ipc"  # no port that other users of the machine can reach
        if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER:
            config.Voila.connection_dir_root = "/tmp"  # in which Voilà makes a private folder

    # Kernels start in the notebook's folder. In an empty one, no model name is also a path.
    with tempfile.TemporaryDirectory(prefix="sink-explorer-") as folder:
        served = shutil.copy(notebook, Path(folder, "Sink Explorer.ipynb"))
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # the page has its own
        # PyTorch's idle threads spin, which starves the browser and other visitors' kernels.
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
        audience.note_server(host, base_url, token is not None)
        asyncio.set_event_loop(asyncio.new_event_loop())
        server = _Server(
            config=config, ip=host, port=port, open_browser=open_browser, log_level="ERROR"
        )
        server.token = token or secrets.token_urlsafe(24)
        server.initialize([str(served)])
        server.start()
