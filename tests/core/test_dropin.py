import copy
import io
import threading

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from transformers import GenerationConfig, TextIteratorStreamer, TextStreamer

import explorer as ex
from explorer import AutoModelForCausalLM, AutoTokenizer
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
PROMPT = torch.tensor([tiny.ids(12)])


@pytest.fixture(scope="module")
def roomy(bare_folder):
    return AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=200)


@pytest.fixture(scope="module")
def tight(bare_folder):
    sizes = {"attention_sink_size": 2, "attention_sink_window_size": 6}
    return AutoModelForCausalLM.from_pretrained(
        bare_folder, **sizes, device_map="auto", torch_dtype=torch.float32
    )


class StopAt(transformers.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length)


def test_it_is_a_real_transformers_model(tight, tmp_path, model_folder):
    assert isinstance(tight, transformers.LlamaForCausalLM)
    assert issubclass(AutoTokenizer, transformers.AutoTokenizer)
    assert AutoTokenizer.from_pretrained(model_folder)("a b") == tiny.speaker().tokenizer("a b")
    tight.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.allclose(again(PROMPT[:, :8]).logits, tight(PROMPT[:, :8]).logits, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 30},
        {"max_new_tokens": 30, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 30, "do_sample": True, "temperature": 0.8, "top_p": 0.9},
        {"max_new_tokens": 30, "do_sample": True, "top_k": 4, "suppress_tokens": [5, 6]},
        {"max_new_tokens": 30, "eos_token_id": list(range(40))},
        {"max_new_tokens": 30, "eos_token_id": list(range(40)), "min_new_tokens": 9},
    ],
)
def test_generate_equals_stock_before_any_eviction(roomy, settings):
    calls = [
        lambda: tiny.model().hf_model.generate(PROMPT, **settings),
        lambda: roomy.generate(input_ids=PROMPT, **settings),
        lambda: roomy.generate(PROMPT, GenerationConfig(**settings)),
    ]
    results = []
    for call in calls:
        torch.manual_seed(1)
        results.append(call().tolist())
    assert results[0] == results[1] == results[2]


def test_padded_batches_and_scores_equal_stock(roomy):
    ids = torch.tensor([[0] * 5 + tiny.ids(7, 1), tiny.ids(12, 2)])
    options = {"attention_mask": ids != 0, "max_new_tokens": 20, "eos_token_id": list(range(3, 12))}
    options |= {"return_dict_in_generate": True, "output_scores": True, "repetition_penalty": 1.2}
    ours, theirs = roomy.generate(ids, **options), tiny.model().hf_model.generate(ids, **options)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert 0 in ours.sequences[:, -1]
    # Stock 5.17 counts padding as a repetition, so the padded row is held to its scores alone.
    alone = tiny.model().hf_model.generate(ids[:1, 5:], **options | {"attention_mask": None})
    assert_allclose(ours.scores[0], [alone.scores[0][0], theirs.scores[0][1]], atol=2e-4)
    logits = roomy(ids, attention_mask=ids != 0).logits
    assert_allclose(
        logits[0, 5:], naive.stock(tiny.model().hf_model, tiny.ids(7, 1)).logits[0], atol=2e-4
    )


@pytest.mark.parametrize("spelling", ["past_key_values", "cache"])
def test_the_hand_written_loop_has_a_bounded_cache(tight, spelling):
    ids = tiny.ids(40)
    out = tight(torch.tensor([ids[:20]]), use_cache=True, **{spelling: None})
    logits = list(out.logits[0])
    for token in ids[20:]:
        out = tight(torch.tensor([[token]]), use_cache=True, **{spelling: out.past_key_values})
        logits.append(out.logits[0, -1])
    assert out.past_key_values.get_seq_length() == 8
    expected = naive.sink(tiny.model().hf_model, ids, 2, 6)
    assert_allclose(torch.stack(logits), torch.stack(expected.logits), atol=2e-4)
    whole = torch.tensor([ids])
    assert float(tight(whole, labels=whole).loss) == pytest.approx(
        expected.nll(ids).mean(), abs=1e-4
    )
    assert_allclose(tight(whole, logits_to_keep=2).logits[0], torch.stack(logits[-2:]), atol=2e-4)


@pytest.mark.parametrize("start", [0, -1])
def test_generation_goes_on_from_its_cache(tight, start):
    options = {"eos_token_id": None, "return_dict_in_generate": True}
    whole = tight.generate(PROMPT, max_new_tokens=21, **options).sequences
    first = tight.generate(PROMPT, max_new_tokens=10, **options)
    second = tight.generate(
        first.sequences[:, start:],
        past_key_values=first.past_key_values,
        max_new_tokens=10,
        **options,
    )
    last = tight(second.sequences[:, -1:], past_key_values=second.past_key_values).logits[0, -1]
    assert [*second.sequences[0, -10:].tolist(), int(last.argmax())] == whole[0, -11:].tolist()


@pytest.mark.parametrize(
    ("sinks", "window"), [(4, 252), pytest.param(16, 1024, marks=pytest.mark.slow)]
)
@pytest.mark.filterwarnings("ignore:The cache's")
def test_the_endless_contrastive_script(bare_folder, capsys, sinks, window):
    model = AutoModelForCausalLM.from_pretrained(
        bare_folder, attention_sink_size=sinks, attention_sink_window_size=window
    )
    prompt, eos = torch.tensor([tiny.ids(window)]), list(range(48))
    config = GenerationConfig(
        penalty_alpha=0.6,
        top_k=5,
        min_new_tokens=100_000,
        max_new_tokens=10**12,
        eos_token_id=eos,
        use_cache=True,
    )
    tokenizer = tiny.speaker().tokenizer
    out = model.generate(
        prompt,
        generation_config=config,
        streamer=TextStreamer(tokenizer, skip_prompt=True),
        stopping_criteria=[StopAt(window + 100)],
        return_dict_in_generate=True,
    )
    new = out.sequences[0, window:].tolist()
    assert len(new) == 100
    assert not set(new) & set(eos)
    assert capsys.readouterr().out.strip() == tokenizer.decode(new).strip()
    engine = out.past_key_values.layers[0].rows[0].engine
    assert len(engine.cached_hidden_states()) == engine.cache.held == sinks + window


def test_an_iterator_streamer_in_another_thread(tight):
    tokenizer = tiny.speaker().tokenizer
    streamer = TextIteratorStreamer(tokenizer, timeout=60)
    thread = threading.Thread(target=tight.generate, args=(PROMPT,), kwargs={"streamer": streamer})
    thread.start()
    assert "".join(streamer) == tokenizer.decode(tight.generate(PROMPT)[0])
    thread.join()


def test_policy_and_decoder_with_a_penalty(tight):
    options = {"max_new_tokens": 60, "eos_token_id": None, "policy": ex.Sink(1, 2)}
    plain = tight.generate(PROMPT, **options)[0, 12:].tolist()
    assert plain == tiny.written(tiny.run(tiny.model(), ex.Sink(1, 2), tiny.ids(12)), 60)
    greedy, ahead = (
        tight.generate(PROMPT, repetition_penalty=1.1, decoder=decoder, **options).tolist()
        for decoder in (ex.Greedy(), ex.Lookahead())
    )
    assert greedy == ahead


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_beams": 3}, r"beam search \(num_beams=3\)"),
        ({"generation_config": GenerationConfig(num_beams=2)}, "beam search"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"assistant_model": object()}, "assistant_model"),
        ({"output_attentions": True}, "output_attentions"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"token_type_ids": torch.ones_like(PROMPT)}, "token_type_ids"),
        ({"cache_implementation": "quantized"}, "policy=Quantized"),
        ({"max_tokens": 5}, "max_tokens; it takes max_new_tokens"),
        ({"forced_eos_token_id": 0}, "does not support forced_eos_token_id"),
        ({"decoder": ex.Lookahead(), "do_sample": True}, "do_sample=True would have no effect"),
        ({"decoder": ex.Sample(), "temperature": 0.2}, "temperature=0.2 would have no effect"),
        ({"decoder": ex.Sample(), "do_sample": False}, "do_sample=False contradicts"),
        (
            {"decoder": ex.Greedy(), "generation_config": GenerationConfig(penalty_alpha=0.6)},
            "penalty_alpha=0.6 would have no effect",
        ),
        ({"do_sample": True, "penalty_alpha": 0.6}, "penalty_alpha=0.6.*beside do_sample=True"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tight, options, words):
    with pytest.raises(ValueError, match=words):
        tight.generate(PROMPT, **options)


def test_a_scripts_processor_runs_once_for_each_token(tight):
    lengths = []
    options = {"output_scores": True, "return_dict_in_generate": True, "eos_token_id": None}
    count = [lambda ids, scores: lengths.append(ids.shape[1]) or scores]
    tight.generate(PROMPT, max_new_tokens=3, logits_processor=count, **options)
    assert lengths == [12, 13, 14]


def test_moving_the_model_after_loading(bare_folder):
    model = AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=6).to(
        torch.bfloat16
    )
    assert (
        model(PROMPT).past_key_values.layers[0].rows[0].engine.cache.stores[0].vectors.keys.dtype
        == torch.bfloat16
    )


@pytest.mark.parametrize("policy", [ex.Sink(2, 9), ex.Recompute(9)])
@pytest.mark.parametrize("score", [-torch.inf, torch.nan])
def test_scores_from_which_nothing_can_be_drawn_are_refused(roomy, policy, score):
    settings = {"decoder": ex.Sample(), "logits_processor": [lambda _, all_: all_.fill_(score)]}
    with pytest.raises(ValueError, match="no token can be drawn"):
        roomy.generate(PROMPT, policy=policy, **settings)


def test_a_scripts_own_empty_cache_carries_on(roomy):
    results = []
    for model in (roomy, tiny.model().hf_model):
        cache, chat = transformers.DynamicCache(), transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            logits = [model(part, past_key_values=cache).logits for part in PROMPT.split(5, 1)]
        ids = PROMPT
        for _ in range(2):
            ids = model.generate(ids, past_key_values=chat, max_new_tokens=4, eos_token_id=None)
            ids = torch.cat([ids, PROMPT[:, :3]], 1)
        results.append((torch.cat(logits, 1), cache.get_seq_length(), ids.tolist()))
    assert_allclose(results[0][0], results[1][0], atol=2e-4)
    assert results[0][1:] == results[1][1:]


def test_a_cache_is_reset_and_what_it_cannot_do_is_refused(roomy):
    out = roomy(PROMPT)
    cache = out.past_key_values
    for act in (
        lambda: cache.crop(3),
        lambda: tiny.model().hf_model(PROMPT, past_key_values=cache),
    ):
        with pytest.raises(ValueError, match="cannot be cropped"):
            act()
    with pytest.raises(ValueError, match="cannot hide tokens that the cache has read"):
        roomy(PROMPT, torch.arange(24)[None] != 3, past_key_values=cache)
    with pytest.raises(ValueError, match="cannot be saved or pickled"):
        torch.save(cache, io.BytesIO())
    cache.reset()
    assert torch.equal(roomy(PROMPT, past_key_values=cache).logits, out.logits)


@pytest.mark.parametrize("settings", [{}, {"penalty_alpha": 0.6, "top_k": 3}])
def test_a_copied_cache_answers_several_questions_about_one_document(tight, settings):
    options = {"max_new_tokens": 8, "eos_token_id": None, **settings}
    cache = transformers.DynamicCache()
    document = tight.generate(PROMPT, past_key_values=cache, **options)
    for seed in (1, 2):
        ids = torch.cat([document, torch.tensor([tiny.ids(3, seed)])], 1)
        answer = tight.generate(ids, past_key_values=copy.deepcopy(cache), **options)
        assert torch.equal(answer, tight.generate(ids, **options))


def test_a_conversation_whose_reply_came_back_as_other_tokens_is_not_read_twice(roomy):
    cache, options = transformers.DynamicCache(), {"max_new_tokens": 5, "eos_token_id": None}
    roomy.generate(PROMPT, past_key_values=cache, **options)
    ids = torch.cat([PROMPT, torch.tensor([tiny.ids(9, 3)])], 1)
    answer = roomy.generate(ids, past_key_values=cache, **options)
    assert torch.equal(answer, roomy.generate(ids, **options))
    assert cache.get_seq_length() == answer.shape[1]


def test_contrastive_settings_go_before_the_models_own_do_sample(roomy, monkeypatch):
    monkeypatch.setattr(roomy.generation_config, "do_sample", True)
    settings = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 10, "eos_token_id": []}
    expected = naive.contrastive(tiny.model().hf_model, tiny.ids(12), 10, 4, 0.6)
    assert roomy.generate(PROMPT, **settings)[0, 12:].tolist() == expected
    assert roomy.generate(PROMPT, GenerationConfig(**settings))[0, 12:].tolist() == expected
    own = {"decoder": ex.Contrastive(4, 0.6), "max_new_tokens": 10, "eos_token_id": []}
    assert roomy.generate(PROMPT, **own)[0, 12:].tolist() == expected


def test_settings_that_stock_takes_with_greedy_decoding(roomy):
    settings = {"early_stopping": True, "length_penalty": 2.0, "renormalize_logits": True}
    settings |= {"synced_gpus": False, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = (x.generate(PROMPT, **settings) for x in (roomy, tiny.model().hf_model))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_allclose(torch.cat(ours.scores), torch.cat(theirs.scores), atol=2e-4)


def test_auto_model_gives_hidden_states(tmp_path):
    stock = tiny.model().hf_model.model
    stock.save_pretrained(tmp_path)
    model = ex.AutoModel.from_pretrained(
        tmp_path, attention_sink_window_size=9, use_flash_attention_2=True, load_in_4bit=False
    )
    assert isinstance(model, transformers.LlamaModel)
    first = model(PROMPT[:, :11])
    last = model(PROMPT[:, 11:], past_key_values=first.past_key_values)
    ours = torch.cat([first.last_hidden_state, last.last_hidden_state], 1)
    assert_allclose(ours, stock(PROMPT).last_hidden_state.detach(), atol=2e-4)
    assert model(PROMPT.repeat(1, 2)).past_key_values.get_seq_length() == 13
    assert model.to(torch.bfloat16)(PROMPT).last_hidden_state.dtype == torch.bfloat16


@pytest.mark.parametrize("options", [{}, {"torch_dtype": torch.float16}])
def test_a_model_that_fails_in_half_precision_is_loaded_in_float32(tmp_path, options):
    hf_model = tiny.build().half()
    for name in ("gate_proj", "up_proj"):
        hf_model.model.layers[0].mlp.get_submodule(name).weight.data *= 1000
    hf_model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="Loaded in float32, since.*overflows"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, policy=ex.Dense(), **options)
    assert_allclose(model(PROMPT).logits, hf_model.float()(PROMPT).logits.detach(), atol=1e-3)


@pytest.mark.parametrize("ignored", [0, -100])
def test_the_loss_with_padding_is_stocks_on_the_real_tokens(roomy, ignored):
    real = torch.tensor([tiny.ids(7)])
    expected = tiny.model().hf_model(real, labels=real).loss.item()
    for sides in ((5, 0), (0, 5)):
        ids, labels = (torch.nn.functional.pad(real, sides, value=x) for x in (0, ignored))
        assert roomy(ids, ids != 0, labels=labels).loss.item() == pytest.approx(expected, abs=1e-4)
    last = {"labels": real[:, -3:], "logits_to_keep": 3}
    assert_allclose(roomy(real, **last).loss, tiny.model().hf_model(real, **last).loss.item(), 1e-4)


def test_a_policy_given_at_loading_is_used_by_forward_and_generate(bare_folder):
    policy, ids = ex.H2O(3, 4), tiny.ids(12)
    model = AutoModelForCausalLM.from_pretrained(bare_folder, policy=policy)
    expected = naive.h2o(tiny.model().hf_model, ids, 3, 4)
    assert_allclose(model(PROMPT).logits[0], torch.stack(expected.logits), atol=2e-4)
    written = model.generate(PROMPT, max_new_tokens=9, eos_token_id=None)[0, 12:].tolist()
    assert written == tiny.written(tiny.run(tiny.model(), policy, ids), 9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policy": ex.Dense(), "attention_sink_size": 4}, "not both"),
        ({"policy": "H2O"}, "policy must be a cache policy"),
        ({"bnb_4bit_quant_type": "nf4"}, "needs load_in_4bit"),
        ({"load_in_3bit": True}, "no setting load_in_3bit"),
        ({"output_attentions": True}, "output_attentions is not supported"),
    ],
)
def test_loading_options_that_cannot_be_honoured_are_refused(bare_folder, options, words):
    with pytest.raises(ValueError, match=words):
        AutoModelForCausalLM.from_pretrained(bare_folder, **options)


@pytest.mark.parametrize("policy", [ex.SnapKV(8, 2), ex.Quantized(ex.Knorm(8))])
def test_a_prompt_is_not_scored_under_a_policy_that_cuts_it_afterwards(bare_folder, policy):
    model, rest = AutoModelForCausalLM.from_pretrained(bare_folder, policy=policy), tiny.ids(9, 1)
    states = ex.AutoModel.from_pretrained(bare_folder, policy=policy)
    for score in (
        lambda: model(PROMPT, labels=PROMPT),
        lambda: model(PROMPT, labels=PROMPT, use_cache=True),
        lambda: model(PROMPT).logits,  # as lm-eval does for log-likelihoods
        lambda: model(PROMPT, logits_to_keep=5),
        lambda: states(PROMPT),
    ):
        with pytest.raises(ValueError, match="evicts nothing until its prompt has ended"):
            score()
    assert model(PROMPT[:, :8], labels=PROMPT[:, :8]).loss > 0  # it fits, so nothing is evicted

    expected = tiny.run(tiny.model(), policy, tiny.ids(12), rest).nll[12:].mean()
    assert (
        abs(expected - tiny.run(tiny.model(), ex.Dense(), tiny.ids(12), rest).nll[12:].mean())
        > 0.01
    )
    for asked in ({"use_cache": True}, {"past_key_values": None}, {"logits_to_keep": 1}):
        cache, ids = model(PROMPT, **asked).past_key_values, torch.tensor([rest])
        loss = model(ids, labels=ids, past_key_values=cache).loss
        assert loss.item() == pytest.approx(expected, abs=1e-4)


class Chat:
    """A script that holds a chat with one cache."""

    def __init__(self, model):
        self.model, self.cache = model, transformers.DynamicCache()
        self.tokenizer = tiny.speaker().tokenizer

    def ids(self, *turns):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": x, "content": text} for x, text in zip(roles, turns, strict=False)]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    def reply(self, ids, **options):
        options = {"past_key_values": self.cache, "max_new_tokens": 6, "eos_token_id": []} | options
        return self.model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    def assert_reply_is_fresh(self, ids, earlier=(), **options):
        reply = self.reply(ids, **options)
        assert reply == self.reply([*earlier, *ids], past_key_values=None)
        assert self.cache.get_seq_length() == len(earlier) + len(ids) + 6
        return reply


@pytest.fixture(scope="module")
def talker(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder, policy=ex.Dense())


FRANCE, ITALY, SPAIN = (f"What is the capital of {x}?" for x in ("France", "Italy", "Spain"))


def test_a_repeated_or_edited_chat_equals_a_fresh_run(talker):
    chat = Chat(talker)
    for _ in range(2):
        said = chat.tokenizer.decode(chat.assert_reply_is_fresh(chat.ids(FRANCE)))
    for turns in (
        (FRANCE, said, ITALY),
        (FRANCE, said, ITALY),
        (FRANCE, said, SPAIN),
        (FRANCE, "No.", "So?"),  # shorter than what the cache has read, as with a thought stripped
        (FRANCE,),
        ("Hello", said, ITALY),
    ):
        chat.assert_reply_is_fresh(chat.ids(*turns))


def test_a_text_whose_first_token_is_edited_equals_a_fresh_run(roomy):
    chat = Chat(roomy)
    reply = chat.reply(tiny.ids(20))
    chat.assert_reply_is_fresh([1, *tiny.ids(20)[1:], *reply, 5])


def test_a_prompt_that_may_be_whole_or_new_is_refused_until_the_script_says_which(talker):
    chat = Chat(talker)
    earlier = [*chat.ids(FRANCE), *chat.reply(chat.ids(FRANCE))]
    for unclear in (chat.ids(ITALY), [5, *chat.ids(FRANCE)[1:]]):
        with pytest.raises(ValueError, match=r"reset\(\) first.*attention_mask that covers"):
            chat.reply(unclear)
    ids = chat.ids(ITALY)
    mask = torch.ones(1, len(earlier) + len(ids))
    earlier += [*ids, *chat.assert_reply_is_fresh(ids, earlier, attention_mask=mask)]
    with pytest.raises(ValueError, match="only its next turn"):  # the first message, sent again
        chat.reply(chat.ids(FRANCE))
    turn = f"<|im_start|>user\n{SPAIN}<|im_end|>\n<|im_start|>assistant\n"
    chat.assert_reply_is_fresh(chat.tokenizer.encode(turn), earlier)
    chat.cache.reset()
    chat.assert_reply_is_fresh(ids)
