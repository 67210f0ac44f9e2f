"""Says which of a model's files is at fault."""

import json
import re
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_POINTER = b"version https://git-lfs"
_LAYER = re.compile(r"(.*?)\.(\d+)\.")  # a weight's name, up to its layer's number
READ_ERRORS = OSError, ValueError, RuntimeError, EOFError, SafetensorError, UnpicklingError
INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(shards))]
    return [folder / "model.safetensors"]


def fault_in(folder: Path, *patterns: str) -> str | None:
    """What is wrong with the first bad file that matches."""
    for file in (each for pattern in patterns for each in sorted(folder.glob(pattern))):
        if not file.is_file():
            continue
        with file.open("rb") as opened:
            if opened.read(len(_POINTER)) == _POINTER:
                return f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull`"
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix == ".bin":
                torch.load(file, "meta", weights_only=True)
            elif file.suffix == ".json":
                json.loads(file.read_text("utf-8"))
        except READ_ERRORS as error:
            return f"{file} is cut off or damaged ({str(error) or repr(error)})"
    return None


def misfit(model: Any, report: dict[str, Any], may_leave_out: bool, needs_head: bool) -> str | None:
    """How the config and the weights disagree, given `from_pretrained`'s loading info."""
    for name, saved, wanted in sorted(report["mismatched_keys"]):
        return f"{name} is {list(saved)} in the weights, but {list(wanted)} by the config"
    used = model.get_decoder(), *[model.get_output_embeddings()] * needs_head
    ids = {id(weight) for part in used for weight in part.parameters()}
    names = {name for name, weight in model.named_parameters() if id(weight) in ids}
    if missing := sorted(names.intersection(report["missing_keys"])):
        return f"the weights lack {missing[0]} ({len(missing)} in all), which would be random"
    # Checkpoints often hold more, such as a vision tower or a layer that drafts tokens.
    if may_leave_out:
        return None
    config = model.config.get_text_config()
    drafts = range(getattr(config, "num_nextn_predict_layers", 0) or 0)
    layers = {found[0] for name in names if (found := _LAYER.match(name))}
    stacks = {_LAYER.sub(r"\1", layer) for layer in layers}
    for name in sorted(report["unexpected_keys"]):
        found = _LAYER.match(name)
        further = found and found[1] in stacks and found[0] not in layers
        if found and int(found[2]) - config.num_hidden_layers in drafts:
            continue
        if further or (name.endswith(".bias") and name.removesuffix("bias") + "weight" in names):
            return f"the config has no place for {name}"
    return None
