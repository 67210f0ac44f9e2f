from itertools import product

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import explorer as ex
from explorer.plots.stacking import stacked
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
WORDS = ("walnut", "lantern")
TOKEN_BYTES = 256  # of the tiny model's cache


def spelled(model, text):
    return model.tokenizer(text, add_special_tokens=False)["input_ids"]


def by_hand(model, haystack, length, depth, trial):
    """Return a trial's context, question and answer, as the manual describes them."""
    statement = spelled(model, f"\nThe secret password is {WORDS[trial]}.\n")
    question = spelled(model, "\nThe secret password is")
    answer = spelled(model, f" {WORDS[trial]}")
    filler = haystack[:32] + haystack[32 + 97 * trial :]
    filler = filler[: length - len(statement + question + answer)]
    place = round(depth * len(filler))
    return filler[:place] + statement + filler[place:], question, answer


def texts_read(monkeypatch, model, **options):
    """Return the result, and all tokens that reached the model, one trial after another."""
    read = []
    tiny.note_tokens(monkeypatch, model, read.extend)
    return ex.recall(model, [ex.Dense()], **options), read


def test_the_fact_lies_at_its_depth_in_a_text_of_exactly_its_length(monkeypatch):
    model, story = tiny.speaker(), ex.sample_text()
    grid = {"lengths": [90, 50], "depths": np.array([1, 0, 0.3])}
    result, read = texts_read(monkeypatch, model, **grid, haystack=story, trials=2)
    places = list(product([50, 90], [0, 0.3, 1]))
    trials = [by_hand(model, spelled(model, story), *x, trial) for x in places for trial in (0, 1)]
    assert read == [token for parts in trials for part in parts for token in part]
    assert len(read) == 6 * (50 + 90)
    table = result.to_frame()
    assert list(zip(table["length"], table["depth"], strict=True)) == places
    assert table["trials"].tolist() == [2] * 6
    assert table["distance"][2] == table["distance"][5] == 0
    assert "repeat it" not in result.summary


def test_a_short_haystack_is_repeated_and_its_first_special_token_stays_first(monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    model = ex.wrap(tiny.speaker().hf_model, tokenizer, compile=False)
    haystack = "The grass is green." + " The sky is blue." * 15
    grid = {"lengths": [200], "depths": [0]}
    result, read = texts_read(monkeypatch, model, **grid, haystack=haystack, trials=1)
    text = tokenizer.decode(read)
    assert text.startswith("<|im_start|>\nThe secret password is walnut.\nThe grass is green.")
    assert (len(read), read.count(1)) == (200, 1)
    assert "The haystack has 81 tokens, so longer texts repeat it" in result.summary


def test_distances_keep_their_text_columns_and_bars():
    model = tiny.speaker()
    result = ex.recall(model, [ex.Dense(), ex.Window(999)], [16, 32], trials=1)
    table, figure = result.to_frame(), result.figure()
    assert list(table) == ["policy", "distance", "success", "filler_loss", "cache_bytes", "trials"]
    essay = spelled(model, ex.sample_text("essay"))
    ids = essay[:32] + spelled(model, "\nThe secret password is walnut.\n") + essay[32:64]
    with torch.no_grad():
        logits = naive.stock(model.hf_model, ids).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[-17:-1], torch.tensor(ids[-16:]))
    assert table["filler_loss"][1] == pytest.approx(loss.item(), rel=1e-4)
    assert (figure.layout.barmode, {each.type for each in figure.data}) == ("group", {"bar"})
    assert [y for x in figure.select_traces(col=2) for y in x.y] == table["filler_loss"].tolist()
    usual = ex.recall(model, [ex.Dense()], trials=1).to_frame()
    assert (list(usual), usual["distance"].tolist()) == (list(table), [16, 48, 96, 192, 384])


@pytest.mark.parametrize(
    ("cut", "read_after", "words"),
    [("question", 1, "after the question"), ("context", 5, "before the question")],
)
def test_the_cut_falls_where_the_summary_says(cut, read_after, words):
    model = tiny.speaker()
    assert len(spelled(model, "\nThe secret password is")) == 5
    result = ex.recall(model, [ex.SnapKV(20, 8)], lengths=[60], depths=[0.5], cut=cut, trials=1)
    assert result.to_frame()["cache_bytes"].tolist() == [TOKEN_BYTES * (20 + read_after)]
    assert f"For SnapKV(20, 8, 7), the cut falls {words}" in result.summary


@pytest.mark.slow
def test_each_cell_equals_greedy_decoding_and_ends_with_the_window():
    model = tiny.real(tiny.PYTHIA)
    stock, essay = model.hf_model, spelled(model, ex.sample_text("essay"))
    grid = {"lengths": [60, 100], "depths": [0, 0.5, 0.9]}
    result = ex.recall(model, [ex.Dense(), ex.Sink(4, 36)], **grid, trials=2)
    success = result.to_frame().set_index(["policy", "length", "depth"])["success"]
    for length, depth in product(*grid.values()):
        written = []
        for trial in (0, 1):
            context, question, answer = by_hand(model, essay, length, depth, trial)
            prompt = torch.tensor([context + question])
            reply = stock.generate(prompt, max_new_tokens=len(answer), do_sample=False)
            written.append(reply[0, prompt.shape[1] :].tolist() == answer)
        assert success["Dense", length, depth] == np.mean(written)

    # The last query sees the 36 tokens before it, and so a password with up to 29 tokens of filler,
    # its ".\n" and the question's other four tokens after it.
    model = tiny.real()
    distances = [26, 28, 29, 30]
    assert len(spelled(model, " walnut.\n")) == 3
    table = ex.recall(model, [ex.Sink(4, 36)], distances, trials=1).to_frame()
    assert table["success"].tolist() == [1, 1, 1, 0]
    assert 0 < success["Sink(4, 36)"].mean() < success["Dense"].mean()


def test_maps_share_one_scale_and_a_stopped_one_leaves_its_other_cells_empty():
    policies, so_far = [ex.Dense(), *map(ex.Window, range(8, 12))], []
    grid = {"lengths": [40, 50], "depths": [0.3333, 0.3334, 1]}
    final = ex.recall(tiny.speaker(), policies, **grid, trials=1, on_result=so_far.append)
    assert final.stopped() is final
    stopped = so_far[3].stopped()
    assert stopped.summary.startswith("The study was stopped after 4 of the 6 places")
    assert stopped.to_frame()["trials"].tolist() == [1, 1, 1, 1, 0, 0] * 5
    figure = stopped.figure()
    labels = [each.label for each in policies]
    assert [title.text for title in figure.layout.annotations] == labels
    assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (0, 1)
    for each in figure.data:
        assert (each.x, each.y) == (("40", "50"), ("33.33%", "33.34%", "100%"))
        assert np.isnan(each.z).tolist() == [[False, False], [False, True], [False, True]]
        assert each.coloraxis == "coloraxis"
    assert len(list(stacked(figure).select_xaxes())) == 5


def test_a_length_may_reach_the_models_limit_and_pass_it_only_in_a_stream():
    tokenizer = tiny.speaker().tokenizer
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
    learned, rotary = (
        ex.wrap(tiny.build(family, **sizes), tokenizer, compile=False)
        for family in ("gpt2", "llama")
    )
    both, options = [ex.Sink(2, 8), ex.Dense()], {"depths": [0.5], "trials": 1}
    assert "trained length" not in ex.recall(learned, both, lengths=[64], **options).summary
    with pytest.raises(ValueError, match="needs 65 positions"):
        ex.recall(learned, both, lengths=[40, 65], **options, progress=pytest.fail)
    assert len(ex.recall(learned, both[:1], lengths=[65], **options).to_frame()) == 1
    summary = ex.recall(rotary, both, lengths=[65], **options).summary
    assert "trained length of 64 tokens, a failure of Dense may" in summary


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"distances": [16], "lengths": [64]}, "either distances, or lengths and depths"),
        ({"distances": [16], "depths": [0]}, "either distances, or lengths and depths"),
        ({"depths": [0, 50, 100]}, "not percentages: for 50%, give 0.5"),
        ({"depths": ["50%"]}, "depths must be a number from 0 to 1"),
        ({"depths": [float("nan")]}, "depths must be a number from 0 to 1"),
        ({"depths": 5}, "depths must be a list"),
        ({"lengths": []}, "lengths must be a list"),
        ({"lengths": [20, 64]}, r"lengths must be at least \d+, not 20"),
        ({"lengths": [10**12]}, "lengths must be a whole number from"),
        ({"cut": "before"}, "cut must be one of 'question', 'context'"),
        ({"haystack": "Too few words."}, "haystack: text is too short: it has 4 tokens"),
        ({"haystack": "Hay. " * 40 + "My Secret\npassword is fig."}, "two answers"),
        ({"haystack": {"messages": [{"role": "user", "content": "Hay. " * 40}]}}, "is a chat"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, words):
    with pytest.raises(ValueError, match=words):
        ex.recall(tiny.speaker(), **options, progress=pytest.fail)


def test_token_ids_do_not_make_up_for_a_missing_tokenizer():
    with pytest.raises(ValueError, match="recall needs a tokenizer"):
        ex.recall(tiny.model(), haystack=tiny.ids(99))
