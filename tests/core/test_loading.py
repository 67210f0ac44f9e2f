"""Loading against a stand-in for the Hub on this machine."""

import json
import os
import shutil
import socket
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nbformat
import peft
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub import utils as hub_utils
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import explorer as ex
from explorer.app.serve.models import open_model
from tests import naive, tiny


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("hub"), tiny.speaker()
    for name in ("safe", "pickled", "remote"):
        model.hf_model.save_pretrained(root / name)
        model.tokenizer.save_pretrained(root / name)
    (root / "pickled" / "model.safetensors").unlink()
    torch.save(model.hf_model.state_dict(), root / "pickled" / "pytorch_model.bin")
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "configuration_novel.Config"}}
    (root / "remote" / "config.json").write_text(json.dumps(remote))
    (root / "remote" / "configuration_novel.py").write_text("raise SystemExit('remote code ran')")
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
        ("own/remote", "needs its own remote code"),
        ("not a name!", "neither a folder nor a name"),
    ],
)
def test_each_failure_says_which_it_is(hub, name, words):
    with pytest.raises(ValueError, match=words):
        ex.load(name)


def test_downloads_report_progress_and_work_offline_afterwards(hub):
    reports = []
    first = open_model(
        "own/safe", "cpu", "auto", False, lambda text, share: reports.append((text, share))
    )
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


def test_loading_leaves_no_widget_in_a_notebook(hub, tmp_path):
    cells = [
        "import explorer as ex\nmodel = ex.load('own/safe', 'cpu')",
        "import huggingface_hub as hub\nhub.hf_hub_download('own/pickled', 'config.json');",
        "import transformers\ntransformers.AutoModel.from_pretrained('own/safe');",
    ]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    plain = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    NotebookClient(notebook, timeout=120).execute(
        env=plain | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path)}
    )
    widgets = ["widget-view" in json.dumps(cell.outputs) for cell in notebook.cells]
    assert widgets == [False, True, True]  # the user's own calls keep their bars


@pytest.mark.parametrize("shown", [True, False])
def test_the_users_progress_settings_count_and_stay(hub, monkeypatch, capsys, shown):
    def hook(factory, args, options):
        seen.append(options["desc"])
        return factory(*args, **options)

    monkeypatch.setattr("explorer.core.model.bars._DELAY", 0)
    for module in (constants, sys.modules["huggingface_hub.utils.tqdm"]):
        monkeypatch.setattr(module, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    groups, seen = ["huggingface_hub.http_get", "huggingface_hub.xet_get", "mine"], []
    (logging.enable_progress_bar if shown else logging.disable_progress_bar)()
    for group in groups[1:]:
        hub_utils.disable_progress_bars(group)
    logging.set_tqdm_hook(hook)
    try:
        ex.load("own/safe", "cpu")
        hidden = [hub_utils.are_progress_bars_disabled(group) for group in groups]
    finally:
        left = logging.set_tqdm_hook(None)
        logging.disable_progress_bar()
    assert (left, seen, hidden) == (hook, ["Loading weights"], [not shown, True, True])
    printed = capsys.readouterr().err
    assert ("model.safetensors: 100%" in printed, "Loading weights" in printed) == (shown, shown)


def test_the_page_loads_no_pickle_and_no_folder_that_a_visitor_names(hub, folders, monkeypatch):
    for name, trusted in (("own/pickled", False), (str(folders / "pickled"), True)):
        with pytest.raises(ValueError, match="Pickled weights can run code"):
            open_model(name, "cpu", "auto", trusted, quiet)
    with pytest.raises(ValueError, match="remote code"):
        open_model(str(folders / "remote"), "cpu", "auto", True, quiet)
    monkeypatch.chdir(folders)
    for name in (str(folders / "safe"), "safe", "./safe", f"../{folders.name}/safe", "~/safe"):
        with pytest.raises(ValueError, match="give it at launch"):
            open_model(name, "cpu", "auto", False, quiet)
    assert open_model("safe", "cpu", "auto", True, quiet).dtype == "float32"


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


def configured(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("model.safetensors", lambda data: data[:-99], r"model\.safetensors is cut off"),
        ("model.safetensors", lambda _: POINTER, r"model\.safetensors is a Git LFS pointer"),
        ("model.safetensors", None, r"no file named model\.safetensors"),
        ("tokenizer.json", lambda _: POINTER, r"tokenizer\.json is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:999], r"tokenizer\.json is cut off"),
        ("tokenizer.json", None, r"tokenizer\.json is missing"),
        ("config.json", lambda data: data[:-9], r"config\.json is cut off"),
        ("config.json", configured(num_hidden_layers=3), r"config\.json.*lack model\.layers\.2"),
        ("config.json", configured(num_hidden_layers=1), r"config\.json.*no place for.*layers\.1"),
        (
            "config.json",
            configured(intermediate_size=8),
            r"config\.json.*\[32, 48\] in the weights",
        ),
    ],
)
def test_a_bad_file_is_named(folders, tmp_path, name, edit, words):
    shutil.copytree(folders / "safe", tmp_path, dirs_exist_ok=True)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if edit:
        (tmp_path / name).write_bytes(edit(data))
    with pytest.raises(ValueError, match=words):
        ex.load(tmp_path)


def test_bare_weights_take_ids_and_name_the_file_that_text_needs(bare_folder):
    stream = tiny.run(ex.load(bare_folder, num_hidden_layers=1), ex.Dense(), [5, 6])
    with pytest.raises(ValueError, match=rf"{bare_folder.name}.*no tokenizer\.json"):
        stream.feed("text")


def test_offline_with_only_the_config_the_weights_are_blamed(hub):
    hf_hub_download("own/safe", "config.json")
    hub.shutdown()
    hub.server_close()
    for attempt in (
        lambda: open_model("own/safe", "cpu", "auto", False, quiet),
        lambda: ex.load("own/safe"),
        lambda: ex.AutoModelForCausalLM.from_pretrained("own/safe"),
    ):
        with pytest.raises(ValueError, match="the weights of own/safe are not downloaded"):
            attempt()


def test_an_adapter_by_name_cannot_lead_a_visitor_to_a_folder(hub, folders):
    for name, base in (("lora", "own/safe"), ("sly", str(folders / "safe"))):
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        hf_model = AutoModelForCausalLM.from_pretrained(folders / "safe")
        hf_model.name_or_path = base
        (wrapper := peft.get_peft_model(hf_model, config)).save_pretrained(
            folders / name, save_embedding_layers=False
        )
        if name == "lora":
            stream = tiny.run(
                open_model("own/lora", "cpu", "auto", False, quiet), ex.Dense(), "a b"
            )
            expected = naive.stock(wrapper, stream.trace.token_ids.tolist()).logits[0, -1]
            assert_allclose(stream.logits, expected, atol=3e-4)
    with pytest.raises(ValueError, match="give it at launch"):
        open_model("own/sly", "cpu", "auto", False, quiet)


@pytest.mark.parametrize("size", [0, 999, 99_999])
def test_a_cut_off_pickle_is_named(folders, tmp_path, size):
    shutil.copytree(folders / "pickled", tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "pytorch_model.bin", size)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is cut off"):
        ex.load(tmp_path)


def test_only_layers_that_draft_tokens_or_that_the_caller_leaves_out_may_be_unused(tmp_path):
    hf_model = tiny.build("deepseek", num_hidden_layers=3)
    hf_model.save_pretrained(tmp_path)
    config = hf_model.config
    config.num_nextn_predict_layers, config.num_hidden_layers = 1, 2
    config.save_pretrained(tmp_path)
    assert len(ex.load(tmp_path).anatomy.layers) == 2
    config.num_hidden_layers = 1
    assert len(ex.load(tmp_path, config=config).anatomy.layers) == 1
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no place for model\.layers\.2"):
        ex.load(tmp_path)
