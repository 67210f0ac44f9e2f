"""Finds a model's files, with an error that says which thing went wrong."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import errors as hub
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

from explorer.loading.bars import DownloadBar
from explorer.loading.faults import fault_in

# Arguments that say where files come from, so the config and the tokenizer need them too.
SOURCE_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
CONFIG, ADAPTER = "config.json", "adapter_config.json"


class Source(NamedTuple):
    """A folder, or a repository on the Hub."""

    name: str
    options: dict[str, Any]  # with which transformers fetches its files
    folder: Path  # that holds those that are on this machine
    is_adapter: bool
    gguf: str | None = None  # the file that holds the config, the tokenizer and the weights

    @property
    def is_offline(self) -> bool:
        """Whether it is a repository from which nothing more can be fetched."""
        return bool(self.options.get("local_files_only"))

    @property
    def arguments(self) -> dict[str, Any]:
        """Those with which any `from_pretrained` of transformers reads it."""
        return self.options | ({"gguf_file": self.gguf} if self.gguf else {})

    def file(self, name: str) -> Path:
        """Fetched if need be. It may not exist."""
        if not Path(self.name).is_dir():
            with suppress(hub.EntryNotFoundError):
                return _fetch(self.name, name, self.options)
        return self.folder / name

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's, or none if there is no such file."""
        file = self.file(name)
        if fault := fault_in(file.parent, name):
            raise ValueError(fault)
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}

    def base(self) -> "Source":
        """The model that an adapter was trained on, or else this one."""
        if not self.is_adapter:
            return self
        if not (name := self.settings(ADAPTER).get("base_model_name_or_path")):
            raise ValueError(f"{self.folder / ADAPTER} names no base_model_name_or_path")
        own = ("revision", "subfolder")
        base = find(name, {key: value for key, value in self.options.items() if key not in own})
        if base.is_adapter:
            raise ValueError(f"the base model of {self.name}, {name}, is itself an adapter")
        return base


def find(name: str, options: dict[str, Any]) -> Source:
    chosen = {key: options[key] for key in SOURCE_OPTIONS if key in options}
    gguf = options.get("gguf_file")
    if Path(name).is_dir():
        chosen.pop("local_files_only", None)
        folder, wanted = (
            Path(name, chosen.get("subfolder", "")),
            [gguf] if gguf else [CONFIG, ADAPTER],
        )
        if not (found := next((each for each in wanted if (folder / each).is_file()), None)):
            raise ValueError(f"the folder {name} holds no model: it has no {wanted[0]}")
        return Source(name, chosen, folder, found == ADAPTER, gguf)
    if chosen.get("local_files_only") or not _hub_answers(name):
        chosen["local_files_only"] = True  # or each file would be tried for half a minute
    # As in transformers, a repository that holds both is an adapter, and a folder is a model.
    file = _reach(name, [gguf] if gguf else [ADAPTER, CONFIG], chosen)
    return Source(name, chosen, file.parent, file.name == ADAPTER, gguf)


def _fetch(name: str, file: str, options: dict[str, Any]) -> Path:
    return Path(hf_hub_download(name, file, tqdm_class=DownloadBar, **options))


def _hub_answers(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG), token=False)
    except (hub.HfHubHTTPError, hub.HFValidationError):
        pass  # `_reach` will say what is wrong
    except Exception:  # the HTTP client and its errors differ between versions
        return False
    return True


def _reach(name: str, files: list[str], source: dict[str, Any]) -> Path:
    """Fetch the first of `files` that the repository has."""
    try:
        for file in files[:-1]:
            with suppress(hub.EntryNotFoundError):
                return _fetch(name, file, source)
        return _fetch(name, files[-1], source)
    except hub.RemoteEntryNotFoundError as error:
        raise ValueError(f"{name} holds no model: it has no {files[-1]}") from error
    except hub.HFValidationError as error:
        raise ValueError(f"{name!r} is neither a folder nor a name like 'owner/model'") from error
    except hub.GatedRepoError as error:
        raise ValueError(
            f"{name} is gated: accept its licence on huggingface.co, then run `hf auth login`"
        ) from error
    except hub.RevisionNotFoundError as error:
        raise ValueError(f"{name} has no revision {source.get('revision')!r}") from error
    except (hub.HfHubHTTPError, hub.LocalEntryNotFoundError) as error:
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is None:
            raise ValueError(
                f"{name} has not been downloaded, and huggingface.co cannot be reached. "
                "Connect to the network, or use a model that is on this machine"
            ) from error
        if answer.status_code not in (401, 403, 404):
            raise ValueError(f"huggingface.co failed to serve {name}; try again later") from error
        raise ValueError(
            f"huggingface.co has no model {name} that you can read. Check the spelling; "
            "for a private model, run `hf auth login`"
        ) from error
