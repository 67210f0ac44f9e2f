"""Loading against a stand-in for the Hub on this machine."""

import json
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import explorer as ex
from explorer.app.serve.models import open_model
from tests import tiny


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("hub"), tiny.speaker()
    for name in ("safe", "pickled", "remote"):
        model.hf_model.save_pretrained(root / name)
        model.tokenizer.save_pretrained(root / name)
    (root / "pickled" / "model.safetensors").unlink()
    torch.save(model.hf_model.state_dict(), root / "pickled" / "pytorch_model.bin")
    remote = {"model_type": "qwen", "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"}}
    (root / "remote" / "config.json").write_text(json.dumps(remote))
    (root / "remote" / "configuration_qwen.py").write_text("raise SystemExit('remote code ran')")
    return root


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, *rest = self.path.partition("?")[0].split("/")
            file, headers, self.body = folders / name / rest[-1] if rest else folders, {}, b""
            if self.path.startswith("/api/"):
                status, self.body = (200, b"[]") if "/tree/" in self.path else (404, b"")
            elif name == "gated":
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif not (folders / name).is_dir():
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif not file.is_file():
                status, headers = 404, {"X-Error-Code": "EntryNotFound"}
            else:
                status, headers, self.body = (
                    200,
                    {"ETag": sha1(file.read_bytes()).hexdigest()},
                    file.read_bytes(),
                )
            self.send_response(status)
            for key, value in {
                **headers,
                "X-Repo-Commit": "0" * 40,
                "Content-Length": len(self.body),
            }.items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        address + "/{repo_id}/resolve/{revision}/{filename}",
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    # transformers keeps a client, with the address that held when it was first needed.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    connect = socket.socket.connect

    def only_here(self, target):
        assert target[0] == "127.0.0.1", f"a test tried to reach {target}"
        return connect(self, target)

    monkeypatch.setattr(socket.socket, "connect", only_here)
    yield server
    server.shutdown()
    server.server_close()


def quiet(*_):
    pass


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own/misspelt", "has no model own/misspelt.*Check the spelling"),
        ("own/gated", "is gated: accept its licence"),
        ("own/remote", "needs its own remote code.*Qwen2"),
        ("not a name!", "neither a folder nor a name"),
    ],
)
def test_each_failure_says_which_it_is(hub, name, words):
    with pytest.raises(ValueError, match=words):
        ex.load(name)


def test_downloads_report_progress_and_work_offline_afterwards(hub):
    reports = []
    first = open_model("own/safe", "cpu", False, lambda text, share: reports.append((text, share)))
    assert [share for text, share in reports if text.startswith("Downloading own/safe")][-1] == 1
    hub.shutdown()
    hub.server_close()
    assert (
        tiny.run(ex.load("own/safe", "cpu"), ex.Dense(), "a b").nll
        == tiny.run(first, ex.Dense(), "a b").nll
    )
    with pytest.raises(
        ValueError, match=r"has not been downloaded, and huggingface\.co cannot be reached"
    ):
        ex.load("own/pickled")


def test_the_page_loads_no_pickle_and_no_folder_that_a_visitor_names(hub, folders, monkeypatch):
    for name, trusted in (("own/pickled", False), (str(folders / "pickled"), True)):
        with pytest.raises(ValueError, match="Pickled weights can run code"):
            open_model(name, "cpu", trusted, quiet)
    with pytest.raises(ValueError, match="remote code"):
        open_model(str(folders / "remote"), "cpu", True, quiet)
    monkeypatch.chdir(folders)
    for name in (str(folders / "safe"), "safe", "./safe", f"../{folders.name}/safe", "~/safe"):
        with pytest.raises(ValueError, match="give it at launch"):
            open_model(name, "cpu", False, quiet)
    assert open_model("safe", "cpu", True, quiet).dtype == "float32"


def test_arguments_pass_through_and_bad_ones_are_named(folders):
    assert ex.load(folders / "safe", rms_norm_eps=0.5).hf_model.config.rms_norm_eps == 0.5
    for options, words in (
        ({"device": "tpu"}, "device 'tpu' is not available"),
        ({"dtype": "int3"}, "dtype must be one of"),
        ({"compile": "yes"}, "compile must be one of"),
        ({"colour": "red"}, "colour"),
    ):
        with pytest.raises(ValueError, match=words):
            ex.load(folders / "safe", **options)
