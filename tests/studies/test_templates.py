"""Agents' logs under the published chat templates that the trl package holds."""

import copy
import json
from functools import cache
from importlib.metadata import distribution

import numpy as np
import pytest

import explorer as ex
from explorer.studies import copies
from explorer.studies.given import given_texts
from explorer.studies.texts import tokenized
from explorer.text import chat
from tests import tiny

FOLDER = distribution("trl").locate_file("trl/chat_templates")
FOR_PICTURES = ("idefics", "llava", "smolvlm")
PUBLISHED = sorted(
    file.stem
    for file in FOLDER.glob("*.jinja")
    if not file.stem.endswith("_training") and not file.stem.startswith(FOR_PICTURES)
)
# These have no place for a system prompt, or for tools or calls.
WITHOUT_SYSTEM = {"gemma", "mistral_v3"}
WITH_TOOLS = {"qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "mistral_nemo", "gptoss", "glm4moe"}


def tool(name="tides"):
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "?"}}}
    function = {"name": name, "description": "Looks up high water.", "parameters": parameters}
    return {"type": "function", "function": function}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, port, spelled=json.dumps):
    function = {"name": "tides", "arguments": spelled({"port": port})}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function}]
    return said("assistant", "", tool_calls=calls)


def result(number, words):
    return said("tool", words, tool_call_id=f"call0000{number}")


SYSTEM = said("system", "You keep the tables of a harbour.")


def agent(spelled=json.dumps):
    return [
        SYSTEM,
        said("user", "When can I sail?"),
        call(1, "Oban", spelled),
        result(1, "Flood at six"),
        said("assistant", "Leave early."),
        said("user", "And further north?"),
        call(2, "Wick", spelled),
        result(2, "Ebb at nine"),
        said("assistant", "Stay ashore."),
        said("user", "Is waiting good or bad?"),
        said("assistant", "good"),
    ]


@cache
def shared_model():
    return ex.wrap(tiny.speaker().hf_model, copy.deepcopy(tiny.speaker().tokenizer), compile=False)


def under(template):
    shared_model().tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    return shared_model()


def read(template, messages, most=None, **row):
    return tokenized(under(template), given_texts([{"messages": messages, **row}]), most)[0]


def decoded(text, indices):
    return shared_model().tokenizer.decode(np.take(text.ids, indices))


def servers_prompt(messages, tools=None):
    return shared_model().tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )


def shows_everything(messages, tools):
    """Whether stock transformers renders all of the agent's chat."""
    try:
        prompt = servers_prompt(messages, tools)
    except Exception:
        return False
    return all(words in prompt for words in ("harbour", "high water", "Oban", "Wick", "Ebb at"))


@pytest.mark.parametrize("template", PUBLISHED)
def test_an_agents_log_is_what_a_server_would_have_built_or_is_refused(template):
    under(template)
    if not shows_everything(agent(dict)[:-1], [tool()]):
        assert template not in WITH_TOOLS
        with pytest.raises(ValueError, match=r"chat template (leaves out|refuses the chat:) \w"):
            read(template, agent(), tools=[tool()])
        return
    text = read(template, agent(), tools=[tool()])
    prompt = servers_prompt(agent(dict)[:-1], [tool()])
    assert decoded(text, range(len(text.ids))).startswith(prompt)
    runs = np.split(text.replies, np.flatnonzero(np.diff(text.replies) > 1) + 1)
    first_call, first, second_call, second, last = (decoded(text, run).strip() for run in runs)
    # A tokenizer that lacks the template's tags may join a full stop to the next "<".
    assert [x.rstrip("<|/[") for x in (first, second, last)] == [
        "Leave early.",
        "Stay ashore.",
        "good",
    ]
    assert decoded(text, range(runs[-1][-1] + 1)).rindex("good") >= len(prompt)
    for scored, port in ((first_call, "Oban"), (second_call, "Wick")):
        assert "tides" in scored and port in scored
        assert not any(words in scored for words in ("sail", "north", "Flood", "Ebb", "user"))
    pinned = decoded(text, np.arange(text.system))
    assert "sail" not in pinned and not pinned.endswith("When")
    for words in ("harbour", "high water"):
        assert (words in pinned) == (prompt.index(words) < prompt.index("When can"))


@pytest.mark.parametrize("template", sorted({*PUBLISHED} - WITHOUT_SYSTEM))
def test_a_reply_whose_word_is_in_the_question_is_scored_after_the_servers_prompt(template):
    messages = [SYSTEM, said("user", "Is this good or bad? I liked it."), said("assistant", "good")]
    text = read(template, messages)
    assert decoded(text, text.replies).strip() == "good"
    assert decoded(text, range(text.replies[0])).startswith(servers_prompt(messages[:2]).rstrip())
    pinned = decoded(text, range(text.system))
    assert "harbour" in pinned and "Is" not in pinned.partition("harbour")[2].split()


def test_a_template_that_wants_arguments_as_a_string_gets_one():
    for spelled in (dict, json.dumps):
        text = read("deepseekv3", agent(spelled))
        assert '```json\n{"port": "Oban"}\n```' in decoded(text, text.replies)


def test_tools_fill_the_cache_and_make_no_copies():
    tools, model = [tool(f"tides_{number}") for number in range(16)], under("qwen2_5")
    chats = [[said("user", f"Tell me of {x}."), said("assistant", x)] for x in ("Oban", "Wick")]
    choice = ex.choose(
        model, [{"messages": x, "tools": tools} for x in chats], 0.1, policies=[ex.Sink], formats=[]
    )
    held = model.tokenizer.apply_chat_template(chats[0], tools=tools)["input_ids"]
    dense = choice.to_frame().iloc[0]
    assert len(held) > 1000 and dense["texts"] == 2
    assert dense["cache_bytes"] >= tiny.run(model, ex.Dense(), held).last.cache_bytes


def test_every_dialect_of_an_agents_log_reads_alike():
    question, answer, flood = "When can I sail?", "Leave early.", '{"at": 6}'
    function, arguments = tool()["function"], {"port": "Oban"}
    spelled = {"name": "tides", "arguments": json.dumps(arguments)}
    openai = [SYSTEM, said("user", question), call(1, "Oban"), result(1, flood)]
    legacy = [
        {"role": "user", "text": question},
        said("assistant", None, function_call=spelled),
        said("function", flood),
        said("assistant", None, refusal=answer),
    ]
    anthropic = [
        said("user", [{"type": "text", "text": question}]),
        said("assistant", [{"type": "tool_use", "id": "a", "name": "tides", "input": arguments}]),
        said("user", [{"type": "tool_result", "tool_use_id": "a", "content": flood}]),
        said("assistant", answer),
    ]
    gemini = [
        {"role": "user", "parts": [{"text": question}]},
        {"role": "model", "parts": [{"functionCall": {"name": "tides", "args": arguments}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tides", "response": {"at": 6}}}]},
        {"role": "model", "parts": [{"text": answer}]},
    ]
    turns = {"human": question, "function_call": json.dumps(spelled), "observation": flood}
    sharegpt = [{"from": who, "value": words} for who, words in (turns | {"gpt": answer}).items()]
    schema = {"input_schema" if key == "parameters" else key: x for key, x in function.items()}
    system = SYSTEM["content"]
    rows = [
        {"messages": [*openai, said("assistant", answer)], "tools": [tool()]},
        {"messages": [SYSTEM, *legacy], "functions": [function]},
        {"system": [{"type": "text", "text": system}], "messages": anthropic, "tools": [schema]},
        {
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": gemini,
            "tools": [{"functionDeclarations": [function]}],
        },
        {"system": system, "conversations": sharegpt, "tools": json.dumps([function])},
    ]
    first, *others = tokenized(under("qwen3"), given_texts(rows), None)
    assert decoded(first, first.replies) == (
        '<tool_call>\n{"name": "tides", "arguments": {"port": "Oban"}}\n</tool_call>' + answer
    )
    assert [(x.text, x.replies.tolist()) for x in others] == [
        (first.text, first.replies.tolist())
    ] * 4


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "is a chat with no turns"),
        (agent()[4:], "begins with the assistant"),
        ([said("user", "Half of \ud83e")], "half of a character"),
        ([{"role": "user", "body": "Hello"}], r"message 1 has no \"content\", and \['body'\]"),
        ([said("user", "What is this?", images=["cat.png"])], "something other than text"),
        ([said("user", "Sum up", attachments=["A b " * 99])], 'under "message.attachments"'),
        ([said("user", [{"text": "Sum up", "file": "A b " * 99}])], '"message.content.file"'),
        ([said("user", "Hi"), said("assistant", "Hm", toolCalls=[tool()])], 'under "toolcalls"'),
        ([*agent()[:3], result(1, [{"type": "image"}])], "something other than text"),
        ([said("user", "", body="Hello")], r"\['body'\] is not understood"),
        ([said("user", "Hi"), {"role": "assistant"}], 'message 2 has no "content"'),
        ([said("user", "Hi"), call(1, "Oban", str)], "a call's arguments, line 1: not valid JSON"),
    ],
)
def test_a_chat_that_is_not_understood_is_left_out_or_else_refused(messages, reason):
    with pytest.raises(ValueError, match=reason):
        read("qwen3", messages)
    rows = [{"messages": agent()}, {"messages": messages}]
    corpus = tokenized(under("qwen3"), given_texts(rows), None)
    assert ([each.name for each in corpus], [*corpus.skipped_rows]) == (["texts[0]"], ["texts[1]"])


@pytest.mark.parametrize(
    "records",
    [[{"title": "Oban", "text": "Tides", "body": "At six"}], [{"type": "file", "name": "a.py"}]],
)
def test_a_tools_list_of_records_is_read_whole(records):
    for turn in (result(1, records), said("user", [{"type": "tool_result", "content": records}])):
        [given] = given_texts([{"messages": [*agent()[:3], turn | {"seen": 1}]}])
        assert json.loads(given.messages[-1]["content"]) == records
        assert given.unused == ("message.seen",)


@pytest.mark.parametrize("template", ["mistral_nemo", "qwen3"])
def test_a_chat_that_is_cut_in_an_earlier_reply_begins_as_the_whole_does(template):
    messages = [SYSTEM, said("user", "Hi"), said("assistant", "Ebb. " * 300), *agent()[-2:]]
    assert read(template, messages, 40).ids == read(template, messages).ids[:40]


def test_the_work_grows_with_what_is_read_of_a_chat(monkeypatch):
    counts, render = [], chat.rendered

    def counting(tokenizer, messages, **options):
        counts[-1] += len(messages)
        return render(tokenizer, messages, **options)

    monkeypatch.setattr(chat, "rendered", counting)
    texts = []
    for rounds in (20, 500):
        counts.append(0)
        texts.append(read("qwen3", agent()[1:] * rounds, most=128))
    assert counts[0] == counts[1] < 1000
    whole = shared_model().tokenizer.apply_chat_template(agent(dict)[1:] * 20)["input_ids"]
    assert texts[1].is_cut and texts[1].ids == whole[:128]


def test_a_templates_own_text_is_no_sign_of_copying(monkeypatch):
    countries = ["France", "Spain", "Italy", "Peru", "Kenya", "Japan", "Chile", "Nepal"]
    rows = [{"question": f"What is the capital of {x}?", "answer": "?"} for x in countries]
    model = under("llama3_1")
    assert len(copies.grouped(model, tokenized(model, given_texts(rows), None))) == 8

    monkeypatch.setattr(copies, "_MOST_PHRASES", 5000)  # as in a log of millions of tokens
    opening = "Hello there, could you please tell me the price of item"
    chats = [
        [said("user", f"{opening} {n}?"), said("assistant", f"It is {n}.")] for n in range(300)
    ]
    rows = [{"messages": each} for each in chats + chats[:50]]
    assert len(copies.grouped(model, tokenized(model, given_texts(rows), None))) == 300
