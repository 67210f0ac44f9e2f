"""Loading against a stand-in for the Hub on this machine."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import nbformat
import peft
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub import utils as hub_utils
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import logging

import explorer as ex
from explorer.app.serve import audience
from explorer.app.serve.models import open_model
from explorer.loading.finding import find
from explorer.loading.hub_kernels import _import_bitsandbytes, without_hub_kernels
from tests import naive, tiny

WORDS = ["<unk>", "<s>", "</s>", "a", "b", *(f"w{n}" for n in range(5, tiny.VOCABULARY))]
OWNERS = "Bearer the-owners-token"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, hf_model = tmp_path_factory.mktemp("hub"), tiny.build()
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in ("safe", "private", "pickled", "remote"):
        hf_model.save_pretrained(root / name)
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / name)
    (root / "pickled" / "model.safetensors").unlink()
    torch.save(hf_model.state_dict(), root / "pickled" / "pytorch_model.bin")
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "configuration_novel.Config"}}
    (root / "remote" / "config.json").write_text(json.dumps(remote))
    (root / "remote" / "configuration_novel.py").write_text("raise SystemExit('remote code ran')")
    return root


def save_lora(base, folder, whole=("model.norm",)):
    """Returns the adapted model."""
    _import_bitsandbytes()  # or peft would, and it would ask the Hub for a kernel
    config = peft.LoraConfig(
        target_modules=["v_proj"],
        init_lora_weights=False,
        alpha_pattern={"model.layers.1.self_attn.v_proj": 3},
        modules_to_save=list(whole),
    )
    hf_model = tiny.build()
    hf_model.name_or_path = str(base)
    (wrapper := peft.get_peft_model(hf_model, config)).save_pretrained(
        folder, save_embedding_layers=False
    )
    return wrapper


def assert_runs_as(model, hf_model):
    stream = tiny.run(model, ex.Dense(), tiny.ids(9))
    assert_allclose(stream.logits, naive.stock(hf_model, tiny.ids(9)).logits[0, -1], atol=3e-4)


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, *rest = self.path.partition("?")[0].split("/")
            server.asked.append((self.path, token := self.headers["Authorization"]))
            file, headers, self.body = folders / name / rest[-1] if rest else folders, {}, b""
            if self.path.startswith("/api/"):
                status, self.body = (200, b"[]") if "/tree/" in self.path else (404, b"")
            elif name == "gated":
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif not (folders / name).is_dir() or (name == "private" and token != OWNERS):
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
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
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
    monkeypatch.setenv("HF_TOKEN", OWNERS.split()[1])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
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


@pytest.mark.slow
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

    monkeypatch.setattr("explorer.loading.bars._DELAY", 0)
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
    wrapper = save_lora("own/safe", folders / "lora")
    assert_runs_as(open_model("own/lora", "cpu", "auto", False, quiet), wrapper)
    save_lora(folders / "safe", folders / "sly")
    for _ in range(2):  # the second time, with a model's own files beside the adapter
        with pytest.raises(ValueError, match="give it at launch"):
            open_model("own/sly", "cpu", "auto", False, quiet)
        shutil.copytree(folders / "safe", folders / "sly", dirs_exist_ok=True)


@pytest.fixture
def under_voila(monkeypatch):
    """The environment of a dashboard's kernel, for a browser on the same machine."""
    monkeypatch.setenv("SERVER_SOFTWARE", "voila/0.5")
    monkeypatch.setenv("SERVER_NAME", "127.0.0.1")
    monkeypatch.setenv(audience._OWNERS_ALONE, "")


def test_visitors_get_only_public_models_and_the_owners_list(
    hub, folders, under_voila, monkeypatch
):
    audience.note_server("127.0.0.1", "/", token_is_given=False)
    owners = open_model("own/private", "cpu", "auto", False, quiet)  # which is now in the cache
    save_lora("own/private", folders / "on-private")
    wrapper = save_lora("own/safe", folders / "on-public")

    audience.note_server("0.0.0.0", "/", token_is_given=False)
    hub.asked.clear()
    for name in ("own/private", "own/on-private", "own/gated", "own/misspelt"):
        with pytest.raises(ValueError, match="shows no public model own/"):
            open_model(name, "cpu", "auto", False, quiet)
    assert_runs_as(open_model("own/on-public", "cpu", "auto", False, quiet), wrapper)
    assert hub.asked
    # transformers sends the token anyway when it lists a model's files, which here is public.
    assert all("/own/safe/tree/" in path for path, token in hub.asked if token)

    hub.shutdown()
    hub.server_close()
    with pytest.raises(ValueError, match="no public model own/private, or cannot be reached"):
        open_model("own/private", "cpu", "auto", False, quiet)
    assert open_model("own/private", "cpu", "auto", True, quiet) is owners
    monkeypatch.setattr("explorer.app.serve.models.MODELS", ["own/safe"])
    assert_runs_as(open_model("own/safe", "cpu", "auto", False, quiet), tiny.build())


@pytest.mark.parametrize(
    ("server", "request_"),
    [
        (("127.0.0.1", "/user/me/", False), {}),
        (("127.0.0.1", "/", True), {}),
        (("127.0.0.1", "/", False), {"SERVER_NAME": "sinks.example"}),
        (("127.0.0.1", "/", False), {"HTTP_X_FORWARDED_FOR": "192.0.2.1"}),
        (None, {}),  # a user's own Voilà
    ],
)
def test_each_way_of_sharing_a_page_counts(under_voila, monkeypatch, server, request_):
    if server:
        audience.note_server(*server)
    for name, value in request_.items():
        monkeypatch.setenv(name, value)
    assert audience.others_can_reach()
    monkeypatch.delenv("SERVER_SOFTWARE")
    assert not audience.others_can_reach()


def rename_weights(folder, rename):
    file = folder / "adapter_model.safetensors"
    save_file({rename(name): weight for name, weight in load_file(file).items()}, file)


@pytest.mark.parametrize("prefix", ["_orig_mod.base_model.model.", "base_model.model._orig_mod."])
def test_an_adapter_saved_from_a_compiled_model_is_applied(folders, tmp_path, prefix):
    wrapper, settings = save_lora(folders / "safe", tmp_path), tmp_path / "adapter_config.json"
    rename_weights(tmp_path, lambda name: name.replace("base_model.model.", prefix))
    settings.write_text(settings.read_text().replace('"model.layers', '"_orig_mod.model.layers'))
    assert_runs_as(ex.load(tmp_path, "cpu"), wrapper)


@pytest.mark.parametrize("beside_its_model", [False, True])
def test_an_adapter_with_an_unused_weight_is_refused(folders, tmp_path, beside_its_model):
    wrapper = save_lora(folders / "safe", tmp_path, ())  # transformers 5.17 misses whole modules
    if beside_its_model:
        shutil.copytree(folders / "safe", tmp_path, dirs_exist_ok=True)
    assert_runs_as(ex.load(tmp_path, "cpu"), wrapper)
    rename_weights(tmp_path, lambda name: name.replace("layers.0", "blocks.0"))
    with pytest.raises(ValueError, match=r"(?s)does not fit.*(blocks|layers)\.0"):
        ex.load(tmp_path, "cpu")


def test_an_adapter_is_not_left_out_where_peft_is_missing(folders, tmp_path, monkeypatch):
    save_lora(folders / "safe", tmp_path)
    shutil.copytree(folders / "safe", tmp_path, dirs_exist_ok=True)
    for module in ("models.auto.auto_factory", "integrations.peft"):
        monkeypatch.setattr(f"transformers.{module}.is_peft_available", lambda: False)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="holds an adapter, which needs: pip install"):
        ex.load(tmp_path, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked", ["sys.argv[1]", "sys.argv[2], load_in_8bit=True, dtype='float16'"]
)
def test_bitsandbytes_fetches_no_kernel(hub, folders, tmp_path, asked):
    """It does so as it is first imported, and only on a CPU with AVX512-BF16."""
    save_lora(folders / "safe", tmp_path / "lora")
    code = f"import sys, explorer as ex; ex.AutoModelForCausalLM.from_pretrained({asked}, "
    code += "device_map='cpu'); assert 'bitsandbytes' in sys.modules; import kernels"
    plain = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "lora", folders / "safe"],
        env=plain | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path)},
        check=True,
    )
    assert hub.asked == []


def test_a_checkpoints_config_fetches_no_kernel(hub, folders, tmp_path):
    shutil.copytree(folders / "safe", folder := tmp_path / "model")
    file = folder / "config.json"
    plain = file.read_bytes()
    file.write_bytes(configured(attn_implementation="kernels-community/flash-attn2")(plain))
    assert_runs_as(ex.load(folder, "cpu"), tiny.build())
    for method in ("eetq", "fbgemm_fp8", "nvfp4", "not-invented-yet"):
        file.write_bytes(configured(quantization_config={"quant_method": method})(plain))
        with pytest.raises(ValueError, match=r"may fetch kernel code.*trust_remote_code=True"):
            ex.load(folder, "cpu")
    assert hub.asked == []
    config = tiny.build().config
    for method in ("mxfp4", "fp8", "mxfp8", "metal"):  # only an accelerator would keep these packed
        config.quantization_config = saved = {"quant_method": method}
        given = without_hub_kernels(find(str(folder), {}), config, {})["quantization_config"]
        if AutoHfQuantizer.supports_quant_method(saved):  # an older transformers may not
            assert AutoHfQuantizer.merge_quantization_configs(saved, given).dequantize


def test_a_gguf_file_loads_as_in_transformers(hub, folders):
    (folder := folders / "gguf").mkdir()
    hf_model, file = tiny.build(), gguf.GGUFWriter(folder / "model.gguf", "llama")
    for name, value in {
        **{"context_length": 256, "embedding_length": 32, "block_count": 2, "vocab_size": 96},
        **{"feed_forward_length": 48, "head_count": 4, "head_count_kv": 2},
        **{"rope_dimension_count": 8, "layer_norm_rms_eps": 1e-6, "tokenizer_model": "llama"},
        **{"token_list": WORDS, "token_scores": [0.0] * 96, "token_types": [2, 3, 3] + [1] * 93},
        **{"unk_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }.items():
        getattr(file, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in hf_model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbouring channels together
            weight = weight.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(name, [".weight"]), weight.contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()

    for name in (folder, "own/gguf"):
        assert_runs_as(model := ex.load(name, "cpu", gguf_file="model.gguf"), hf_model)
        assert model.tokenizer.convert_tokens_to_ids(["a", "w9"]) == [3, 9]
        with pytest.raises(ValueError, match=r"holds no model: it has no other\.gguf"):
            ex.load(name, gguf_file="other.gguf")
    os.truncate(folder / "model.gguf", 9999)
    with pytest.raises(ValueError, match=r"cannot (read|load) .*gguf"):
        ex.load(folder, gguf_file="model.gguf")


@pytest.mark.parametrize("size", [0, 999, 49_999])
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
