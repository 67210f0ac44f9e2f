import io

import pytest

import explorer as ex
from tests import tiny

SINK = ex.Sink(4, 60)


def test_a_change_reuses_what_came_before_and_follows_the_controls(view, monkeypatch):
    passes = []
    tiny.note_tokens(monkeypatch, tiny.speaker(), passes.append)
    view.do("seek", 300).rest()
    before = view.explorer.trace.token_ids.tolist()
    passes.clear()
    view.do("change", "hide", 0, 0, 300, False).rest()
    assert view.explorer.compare_with == ex.Knockout(SINK, 0, start=300)
    first = next(at for at in range(300) if before[at : at + len(passes[0])] == passes[0])
    assert 300 - 128 < first <= 300
    view.assert_equals_fresh_run(tiny.speaker())

    view.do("change", "pin", 9, 11, 300, True).use("Policy", "H2O").use("More").use("Shifted", True)
    hidden = ex.Knockout(ex.Shifted(ex.H2O(32, 32)), 0, start=300)
    assert view.explorer.compare_with == ex.Pinned(hidden, range(9, 12))
    view.do("seek", 80).use("“The” (0) hidden from 300").assert_equals_fresh_run(tiny.speaker())
    view.do("fetch", "run").until(lambda: len(view.files) == 2)
    saved = ex.open_trace(io.BytesIO([*view.files.values()][1]))
    assert saved.info.policy == ex.Pinned(hidden.policy, range(9, 12)).describe()


def test_changes_given_as_compare_with_stay_for_another_text(view):
    view.explorer.compare_with = ex.Knockout(SINK, 0)
    view.explorer.text = ex.sample_text("essay")[:200]
    view.use("Window", 9).assert_equals_fresh_run(tiny.speaker())
    assert view.explorer.compare_with == ex.Knockout(ex.Sink(4, 9), 0)


def test_a_policy_from_code_keeps_its_changes_until_their_chips_go(show):
    view = show(ex.Pinned(SINK, "prompt"))
    view.use("Window", 9).use("Prompt", 20).assert_equals_fresh_run(tiny.speaker())
    assert view.parts["run"]["pins"] == [[0, 20]]
    assert "no token to pin" in view.use("Policy", "Recompute").error
    assert view.use("the prompt pinned").explorer.policy == ex.Sink(4, 9)


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_a_pinned_system_prompt_is_all_before_the_first_turn(show, system):
    view, tokenizer = show(ex.Sink(1, 4), tiny.terse()), tiny.terse().tokenizer
    view.use("Mode", "Chat").use("System prompt", system).use("Pin it", True)
    trace = view.do("speed", 1000).use("Message", "Hi").rest().explorer.trace
    chat = [{"role": "system", "content": system}] * bool(system)
    chat.append({"role": "user", "content": "Hi"})
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert trace.text.startswith(text)
    held = "".join(trace[at].text for at in trace[-1].origins[0, 0, :-5])
    assert held == text.partition("<|im_start|>user")[0]
