import json
from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import explorer as ex
from tests import naive, tiny


def test_scores_equal_stocks_attention_to_the_token_to_copy(monkeypatch):
    model, read = ex.wrap(tiny.build(max_position_embeddings=512)), []
    tiny.note_tokens(monkeypatch, model, read.extend)
    found = ex.retrieval_heads(model)
    repeat = len(read) - 31
    assert (read[16:47], repeat - 48) == (read[repeat:], 350)
    attention = torch.cat(naive.stock(model.hf_model, read, output_attentions=True).attentions)
    on_next = attention[:, :, range(repeat, len(read)), range(17, 48)].mean(-1)
    assert_allclose(found.scores, on_next.view(2, 2, 2).amax(-1), atol=1e-5)
    ranked = sorted(np.ndindex(2, 2), key=lambda head: -found.scores[head])
    assert (found.top(0), found.top(0.5), found.top(1)) == ([], ranked[:2], ranked)
    by_share, listed = (
        tiny.run(model, ex.DuoAttention(full, 1, 3), tiny.ids(20)) for full in (0.5, ranked[:2])
    )
    assert (by_share.last.origins == listed.last.origins).all()


@pytest.mark.parametrize("family", ["gpt2", "mpt", "gemma2"])
def test_short_and_sliding_models_are_probed_too(family):
    scores = ex.retrieval_heads(tiny.model(family)).scores
    assert scores[1].min() > 0
    assert (scores[0] == 0).all() == (family == "gemma2")


@pytest.mark.parametrize(
    "data",
    [
        b"1.000e-01\t1.25e+00\n-5e-2\t0.75\n",
        "0,1;1,25;\r\n\r\n-0,05;0,75;\r\n;;\r\n".encode("utf-16"),
        b'"0.1","1.25"\n"-0.05","0.75"',
        b"  0.1  1.25\n-0.05  0.75 \n",
    ],
)
def test_a_pattern_file_as_people_save_it(tmp_path, data):
    (tmp_path / "full_attention_heads.tsv").write_bytes(data)
    for path in (tmp_path, tmp_path / "full_attention_heads.tsv"):
        found = ex.retrieval_heads(tiny.model(), path)
        assert found.scores.tolist() == [[0.1, 1.25], [-0.05, 0.75]]
        assert found.top(0.5) == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\tb\n1\t2\n3\t4", "line 1: 'a' is not a number; the table has no header"),
        ("1\t2\n3", "line 2: 1 numbers, after rows of 2"),
        ("1\t2\nnan\t3", "line 2: 'nan' is not a number"),
        ("1\t2\n3\t4\n5\t6", "3 rows of 2 scores, but .* has 2 layers of 2 key-value heads"),
        (";;\n", "holds no numbers"),
    ],
)
def test_a_bad_pattern_file_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "heads.tsv").write_text(text)
    with pytest.raises(ValueError, match=f"heads.tsv.*{words}"):
        ex.retrieval_heads(tiny.model(), tmp_path / "heads.tsv")


def test_equal_scores_are_spread_over_the_layers(tmp_path):
    model, scores = ex.wrap(tiny.build(num_hidden_layers=8), compile=False), np.ones((8, 2))
    scores[7, 1], scores[0, 0] = 2, 0.5
    np.savetxt(tmp_path / "heads.tsv", scores, delimiter="\t")
    found = ex.retrieval_heads(model, tmp_path / "heads.tsv")
    (best, *few), (_, *more) = found.top(5 / 16), found.top(9 / 16)
    assert (best, found.top(1)[-1]) == ((7, 1), (0, 0))
    assert Counter(layer // 4 for layer, _ in few) in ({0: 2, 1: 2}, {0: 3, 1: 1})
    assert sorted(layer for layer, _ in more) == [*range(8)]


def test_a_patterns_sizes_are_read_from_its_config(tmp_path):
    (tmp_path / "full_attention_heads.tsv").write_text("0\t1\n0.5\t0\n")
    assert ex.retrieval_heads(tiny.model(), tmp_path).policy(0.25) == ex.DuoAttention([(0, 1)])
    config = {"lr": 0.02, "sink_size": 128, "recent_size": 256, "deploy_sink_size": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    policy = ex.retrieval_heads(tiny.model(), tmp_path).policy(0.5)
    assert policy == ex.DuoAttention([(0, 1), (1, 0)], 128, 256)
    (tmp_path / "config.json").write_text(json.dumps(config | {"recent_size": "many"}))
    with pytest.raises(ValueError, match=r"recent_size in .*config\.json must be a whole number"):
        ex.retrieval_heads(tiny.model(), tmp_path)


@pytest.mark.slow
def test_a_quarter_of_the_heads_recall_a_code_that_sinks_at_equal_bytes_cannot():
    model = tiny.real()
    story = model.tokenizer(ex.sample_text())["input_ids"]
    question, code = (
        model.tokenizer(x)["input_ids"] for x in ("\nThe secret code is ", "48213977")
    )
    ids = [*story[:90], *question, *code, *story[90:730], *question]
    duo = tiny.run(
        model, ex.DuoAttention(ex.retrieval_heads(model).top(0.25), 4, 60), ids, memory_mb=0
    )
    tokens = -(-duo.last.cache_bytes // duo.trace[0].cache_bytes)
    sinks = tiny.run(model, ex.Sink.sized(tokens), ids, memory_mb=0)
    assert (
        duo.last.cache_bytes <= sinks.last.cache_bytes < 0.32 * len(ids) * duo.trace[0].cache_bytes
    )
    assert tiny.written(duo, len(code)) == code
    assert tiny.written(sinks, len(code))[:3] != code[:3]
