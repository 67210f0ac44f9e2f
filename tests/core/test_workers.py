"""What a pickled model holds, and what a worker makes of it."""

import json
import pickle
import shutil

import peft
import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from tests import naive, tiny

IDS = tiny.ids(30)


def in_worker(model):
    """An executor's worker is a process that unpickles one task after another."""
    return pickle.loads(pickle.dumps(model))


def assert_holds(model, hf_model):
    expected = naive.losses(naive.stock(hf_model, IDS).logits[0], IDS)
    assert_allclose(tiny.run(model, ex.Dense(), IDS).nll, expected, atol=2e-4)


def other_weights():
    hf_model = tiny.build()
    weight = hf_model.lm_head.weight.data
    weight[:] = weight.flip(0)  # no sum of all its values notices this
    return hf_model


def test_a_worker_loads_once_and_again_for_new_weights_under_the_same_name(tmp_path):
    tiny.build().save_pretrained(tmp_path)
    model = ex.load(tmp_path)
    assert len(pickle.dumps(model)) < 1000
    assert in_worker(model) is in_worker(model)
    other_weights().save_pretrained(tmp_path)
    assert_holds(in_worker(ex.load(tmp_path)), other_weights())


def test_a_task_that_changes_the_workers_model_does_not_spoil_the_next(bare_folder):
    model = ex.load(bare_folder)
    in_worker(model).hf_model.lm_head.weight.detach().mul_(2)
    assert_holds(in_worker(model), tiny.build())


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("change", ["weights", "config", "adapter"])
def test_a_worker_refuses_files_that_have_changed_since_the_caller_loaded_them(tmp_path, change):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny.build().save_pretrained(base)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.build(), lora).save_pretrained(adapter)
    rewrite(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    task = pickle.dumps(ex.load(adapter))
    if change == "weights":
        shutil.rmtree(base)
        other_weights().save_pretrained(base)
    elif change == "config":
        rewrite(base / "config.json", rms_norm_eps=0.1)
    else:
        rewrite(adapter / "adapter_config.json", lora_alpha=64)
    with pytest.raises(ValueError, match="now holds other weights or settings"):
        pickle.loads(task)


def test_no_token_travels(model_folder):
    secret = "hf_" + "s" * 30
    model = ex.load(model_folder, token=secret, adapter_kwargs={"token": secret})
    by_name = pickle.dumps(model)
    with torch.no_grad():
        model.hf_model.lm_head.weight *= 2
    whole = pickle.dumps(model)
    assert len(by_name) < 1000 < len(whole)
    assert secret.encode() not in by_name + whole
    assert_holds(pickle.loads(by_name), tiny.speaker().hf_model)
