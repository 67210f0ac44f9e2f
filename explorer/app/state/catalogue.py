"""The studies that the page offers, and the fields of their forms."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.app.state.setup import DTYPES
from explorer.serving import ENGINES
from explorer.studies.layouts import CUTS

KNOCKOUT_MAP = "Knock-out map"
HEAD_BUDGETS = "Budgets by head"
ROWS_CUT = "cut of rows"  # the field, which Choose has only for texts with questions
_SETS_OF_TICKS = ("texts", "policies", "formats")


@dataclass(frozen=True)
class Study:
    function: str  # its public name
    question: str
    fields: tuple[str, ...]  # of the form
    ticked: tuple[str, ...] = ()  # policies
    uses_policy: bool = True
    takes_one_row: bool = False  # of a file that holds several


class Field(NamedTuple):
    label: str
    first: Any
    options: tuple[str, ...] = ()  # to choose from, beside `first`


STUDIES = {
    "Choose": Study(
        "choose",
        "Which policy is best within your budget for the cache? Each policy is sized to fit, and "
        "scored on the texts and on facts planted in them. Each sample gives three passages. Open "
        "file adds your own texts, questions or chat logs, several at a time. Click a policy to "
        "watch it.",
        (*_SETS_OF_TICKS, "budget_mb", "kv_dtype", "engine", "by", ROWS_CUT, "max_tokens", "fit"),
        ("Sink", "Window", "H2O"),
        uses_policy=False,
    ),
    HEAD_BUDGETS: Study(
        "head_budgets",
        "How much cache does each key-value head need? Heads differ widely, so the same bytes go "
        "further if each gets a budget of its own.",
        ("texts", "kind", "max_tokens"),
        uses_policy=False,
    ),
    "Compare": Study(
        "compare",
        "Which policy predicts this text best, at the cache size set above, and at what cost? "
        "Window only keeps the newest tokens; Recompute reads them afresh for every token.",
        ("policies", "max_tokens"),
        ("Sink", "Window", "Dense", "Recompute"),
    ),
    "Recall": Study(
        "recall",
        "Does the model still know a fact from earlier in the text, at the cache size set above? A "
        "password is planted in this text, at each depth from its start (0%) to its end (100%), "
        "and then asked for.",
        ("policies", "lengths", "depths", "trials", "cut"),
        ("Sink", "SnapKV", "Dense"),
        takes_one_row=True,
    ),
    "Eviction cost": Study(
        "eviction_cost",
        "What would the dense model have looked at, among the tokens that this policy evicted?",
        ("max_tokens",),
        takes_one_row=True,
    ),
    "Sweep": Study(
        "sweep",
        "What is the smallest cache that is good enough for this text? "
        "Click a cell to set the sliders.",
        ("sinks", "windows", "tolerance", "max_tokens"),
        uses_policy=False,
    ),
    KNOCKOUT_MAP: Study(
        "knockout_map",
        "Which layers, or which heads, need these tokens? Each loses them in turn, under the "
        "policy set above. Click one to watch that beside the untouched run.",
        ("tokens", "each", "part", "max_tokens"),
        takes_one_row=True,
    ),
    "Why sinks form": Study(
        "sink_profile",
        "Which layers lean on the first tokens, what marks their keys and values, "
        "and does it matter what those tokens say?",
        ("max_tokens",),
        takes_one_row=True,
    ),
}
FIELDS = {
    "budget_mb": Field("Budgets in MB", "1"),
    "kv_dtype": Field("Count bytes in", "the model's type", DTYPES[1:]),
    "engine": Field("Serve with", "anything", tuple(ENGINES)),
    "by": Field("Rank by", "automatic", ("divergence", "perplexity", "recall", "answers")),
    "fit": Field("Fit a budget to each head", False),
    "kind": Field("Each head runs", "H2O"),  # the options are the policies that suit
    "sinks": Field("Sink counts", "0, 1, 4"),
    "windows": Field("Window sizes", "32, 64, 128"),
    "tolerance": Field("Within % of dense", "10"),
    "lengths": Field("Lengths in tokens", "64, 128, 256"),
    "depths": Field("Depths in %", "0, 25, 50, 75, 100"),
    "trials": Field("Trials", "2"),
    "cut": Field("Cut a prompt", CUTS["question"], (CUTS["context"],)),
    ROWS_CUT: Field("Cut a prompt", "as the rows say", tuple(CUTS.values())),
    "tokens": Field("Stream indices", "0"),
    "each": Field("In each", "layer", ("head",)),
    "part": Field("Remove the", "key", ("value",)),
    "max_tokens": Field("Tokens", 768),
}
_PHRASES = {
    "The result's skipped_rows": "The list below",
    'cut to "context"': f"“{FIELDS['cut'].label}” to “{CUTS['context']}”",
    'cut="context" needs': f"“{FIELDS['cut'].label}” {CUTS['context']} needs",
}


def in_the_forms_words(message: str) -> str:
    """Replace the names of a study's arguments by the labels of their fields.

    Names within code, such as an engine's flags, and within the names of files stay.
    """
    for name, field in FIELDS.items():
        if "_" in name:  # the others are plain words
            message = re.sub(rf"(?<![\w\"]){name}\b(?![=\"]|\.\w)", f"“{field.label}”", message)
    for phrase, words in _PHRASES.items():
        message = message.replace(phrase, words)
    return message
