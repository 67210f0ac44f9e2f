import io
import json
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import errors
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import explorer as ex
from explorer.app.controls.upload import LIMITS
from explorer.app.serve import weights
from explorer.loading.finding import Source


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Two shards of 100 bytes, reported as Xet does: the bytes written lag those received."""
    hub = SimpleNamespace(
        go=threading.Semaphore(0), asked=[], source=Source("a/b", {}, tmp_path, False)
    )
    shards = {"x": "1.safetensors", "y": "2.safetensors"}
    index = json.dumps({"metadata": {"total_size": 200}, "weight_map": shards})

    def transfer(tqdm_class):
        bars = XetDownloadProgressReporter(
            reconstruction_desc="", total=100, log_level=20, tqdm_class=tqdm_class
        )
        for received, written in ((40, 0), (40, 10), (90, 30), (90, 100)):
            assert hub.go.acquire(timeout=30)
            rates = dict.fromkeys(
                ["total_bytes_completion_rate", "total_transfer_bytes_completion_rate"], 1
            )
            sizes = {"total_bytes_completed": written, "total_transfer_bytes_completed": received}
            bars.update_progress(SimpleNamespace(total_bytes=100, **sizes, **rates))

    def download(name, file, tqdm_class):
        if file == "model.safetensors":
            raise errors.EntryNotFoundError(file)
        if file in shards.values():
            hub.asked.append(file)
            (thread := threading.Thread(target=transfer, args=[tqdm_class])).start()
            thread.join()
        (tmp_path / file).write_text("0" * 100 if file in shards.values() else index)
        return tmp_path / file

    monkeypatch.setattr(weights, "hf_hub_download", download)
    return hub


def test_progress_never_jumps_back(hub):
    shares = []
    assert weights.download_weights(
        hub.source, lambda _, share: (shares.append(share or 0), hub.go.release())
    )
    assert shares == sorted(shares)
    assert {0.2, 0.45, 0.7} <= set(shares)


def test_choosing_another_model_does_not_wait_and_coming_back_does_not_start_again(hub):
    def give_up(*_):
        if hub.asked:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        weights.download_weights(hub.source, give_up)
    assert not (hub.source.folder / "1.safetensors").exists()
    assert weights.download_weights(hub.source, lambda *_: hub.go.release())
    assert hub.asked == ["1.safetensors", "2.safetensors"]


def test_a_lost_connection_is_not_blamed_on_the_weights(hub, monkeypatch):
    def unreachable(*_, **__):
        raise errors.LocalEntryNotFoundError("no route")

    monkeypatch.setattr(weights, "hf_hub_download", unreachable)
    with pytest.raises(ValueError, match=r"cannot download a/b: huggingface\.co cannot be reached"):
        weights.download_weights(hub.source, lambda *_: None)


def test_whatever_run_is_downloaded_opens_again(show, monkeypatch):
    def download(limit):
        monkeypatch.setitem(LIMITS, "run", limit)
        view.files.clear()
        view.do("fetch", "run").until(lambda: view.files or view.session.error)
        return view.files.get("run.sinktrace")

    view = show(ex.SnapKV(24, 4)).do("seek", 40).rest()  # inside the prompt
    whole = download(LIMITS["run"])
    small = download(len(whole) // 2)
    assert len(small) <= len(whole) // 2
    trace = ex.open_trace(io.BytesIO(small))
    assert (len(trace), trace[-1].has_attention, trace[0].has_attention) == (41, True, False)
    assert download(5000) is None
    assert "Download it from an earlier step" in view.error
