"""What the user has asked to see."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer.bundle import SAMPLES, sample_text
from explorer.decoders import Decoder, Greedy, Sample
from explorer.policies import Policy, Sink
from explorer.policies.changes import with_changes
from explorer.policies.wrapper import Change, wrapped, wrappers
from explorer.studies.given import from_upload
from explorer.studies.layouts import GivenText
from explorer.words import counted

if TYPE_CHECKING:
    from explorer.core.checked_model import Model

MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "openai-community/gpt2",
)
DTYPES = ("auto", "float32", "bfloat16", "float16")
MODES = ("Read", "Generate", "Chat")
# A small model's greedy text soon runs in a circle, which hides a collapse. With a seed, a run that
# is recomputed after a slider has moved can be compared.
SAMPLING = Sample(0.8, 40, seed=0)
SHORTER_PROMPT = "use a shorter prompt"  # the core's advice, for which the page names a control


@dataclass(frozen=True)
class Document:
    name: str
    text: str = field(repr=False)
    note: str = ""

    @classmethod
    def sample(cls, name: str = "story") -> "Document":
        return cls(SAMPLES[name], sample_text(name))

    @cached_property
    def rows(self) -> list[GivenText]:
        """The texts or chats that it holds. Prose is one, and so is a file with no usable row."""
        return [row for row in self.all_rows if not row.fault] or [GivenText(self.name, self.text)]

    @cached_property
    def has_contexts(self) -> bool:
        """Whether any row has a question that can be told apart from the text that it is about."""
        return any(row.context for row in self.rows)

    @cached_property
    def contents(self) -> str:
        """Count what its rows are, as in "3 contexts, 9 questions". One plain text gives ""."""
        counts: Counter[str] = Counter()
        for row in self.rows:
            if row.questions:
                counts.update(context=1, question=len(row.questions))
            elif row.messages:
                counts.update(chat=1)
            elif row.question or row.answers:
                counts.update(question=1)
            else:
                counts.update(text=1)
        if counts == Counter(text=1):
            return ""
        return ", ".join(counted(count, noun) for noun, count in counts.items())

    @cached_property
    def remarks(self) -> str:
        """What a reader must know of how it was read."""
        faults = [row.fault.rstrip(".") for row in self.all_rows if row.fault]
        if not faults:
            return self.note
        if len(faults) == len(self.all_rows):
            said = "No row can be used, so the file is shown as plain text"
        else:
            said = f"{counted(len(faults), 'row')} had to be left out"
        return f"{self.note} {said}: {faults[0]}.".strip()

    @cached_property
    def all_rows(self) -> list[GivenText]:
        """With those that have a fault. Nothing in them is taken for the name of a file."""
        try:
            return list(from_upload(self.name, self.text))
        except ValueError as error:
            return [GivenText(self.name, fault=str(error))]


class Fingerprint(NamedTuple):
    """The state of a model that the user holds. See fingerprint.py."""

    revision: tuple[int, int]
    contents: tuple[Any, ...]
    runs_user_code: bool  # such as a hook, whose effect no fingerprint can capture


@dataclass(frozen=True)
class GivenModel:
    """The model that came from code or from the command line. Only its name may be a folder."""

    name: str = MODELS[0]
    loaded: "Model | None" = None
    fingerprint: Fingerprint | None = None
    checked_in: int = -1  # the epoch in which the fingerprint was taken


def is_own(policy: Policy) -> bool:
    """Whether a user wrote this policy, or a wrapper around it."""
    return not all(part.is_built_in() for part in (*policy.parts, *wrappers(policy)))


@dataclass(frozen=True)
class WhatIf:
    """Pins and knock-outs of the text on show. They lie over the settings, and alter none."""

    changes: tuple[Change, ...] = ()  # innermost first; the policies that they wrap do not count
    is_swapped: bool = False  # it began in the second run, whose policy has become the first
    is_from_code: bool = False  # it was given as `compare_with`, and so stays for another text
    prompt_tokens: int | None = None  # in place of the setup's, to repeat what a study read


@dataclass(frozen=True)
class Setup:
    model: str = MODELS[0]
    given: GivenModel = GivenModel()
    # It goes up whenever the user's code may have run. A user's policy or hook can depend on
    # anything in the kernel, so its results hold only for the epoch in which they were computed.
    epoch: int = 0
    policy: Policy = field(default_factory=lambda: Sink(4, 60))
    rival: Policy | None = None  # shown beside `policy`, unless a what-if or a chat is
    what_if: WhatIf = WhatIf()
    mode: str = "Read"
    document: Document = field(default_factory=Document.sample)
    row: int = 0  # which of the document's rows is read
    prompt_tokens: int = 160  # how much of the document is the prompt, if the policy needs one
    prompt: str = "Once upon a time, in a small village by the sea, there lived"
    system: str = ""  # a chat's system prompt; without one, the template may add its own
    pins_system: bool = False
    messages: tuple[str, ...] = ()
    decoder: Decoder = field(default_factory=Greedy)
    decoders_left: Mapping[str, Decoder] = field(default_factory=dict)  # by mode
    policies: list[Policy] = field(init=False, compare=False)  # those on show, one or two

    def __post_init__(self) -> None:
        """Refuse a change that does not suit the policy."""
        changed = wrapped(self.policy, self.what_if.changes)
        if self.mode == "Chat":  # two chats' replies would differ in length
            policies = [changed]
        elif self.what_if.changes:
            policies = [self.policy, changed]
        else:
            policies = [self.policy] if self.rival is None else [self.policy, self.rival]
        object.__setattr__(self, "policies", policies)

    @property
    def text(self) -> GivenText:
        """What is read in Read mode."""
        return self.document.rows[self.row]

    @property
    def needs_prompt(self) -> bool:
        return any(policy.rules.needs_prompt for policy in self.policies)

    @property
    def prompt_length(self) -> int:
        """How much of the document is read as the prompt."""
        return self.what_if.prompt_tokens or self.prompt_tokens

    @property
    def lanes(self) -> list["Setup"]:
        """One setup for each policy on show."""
        alone = replace(self, rival=None, what_if=WhatIf(), prompt_tokens=self.prompt_length)
        return [replace(alone, policy=policy) for policy in self.policies]

    @property
    def users_model(self) -> "Model | None":
        """The model in use, if the user holds it too."""
        return self.given.loaded if self.model == self.given.name else None

    @property
    def is_unchecked(self) -> bool:
        """Whether the user's model may have changed since its fingerprint was taken."""
        return self.users_model is not None and self.given.checked_in != self.epoch

    @property
    def model_runs_user_code(self) -> bool:
        fingerprint = self.users_model and self.given.fingerprint
        return bool(fingerprint and fingerprint.runs_user_code)

    @property
    def runs_user_code(self) -> bool:
        return self.model_runs_user_code or any(map(is_own, self.policies))

    @property
    def model_key(self) -> tuple[Any, ...]:
        """Setups with the same key have models that compute the same."""
        if self.users_model is None:
            return (self.model,)
        return self.model, self.given.fingerprint, self.epoch if self.model_runs_user_code else None

    @property
    def source(self) -> tuple[Any, ...]:
        """What is read. While this stays the same, so does the playhead."""
        chat = self.system, self.messages
        given = {"Read": (self.document, self.row), "Generate": self.prompt, "Chat": chat}
        return self.model, self.mode, given[self.mode]

    @property
    def key(self) -> tuple[Any, ...]:
        """Setups with the same key give the same runs."""
        policies = self.policies
        code = self.model_key, policies, self.epoch if self.runs_user_code else None
        if self.mode != "Read":
            return *self.source, *code, self.decoder, self.mode == "Chat" and self.pins_system
        return *self.source, *code, self.needs_prompt and self.prompt_length

    def without_changes(self) -> "Setup":
        """Return the setup that the what-if lies over."""
        if self.what_if.is_swapped and self.rival:
            return replace(self, policy=self.rival, rival=self.policy, what_if=WhatIf())
        return replace(self, what_if=WhatIf())

    def has_text_of(self, earlier: "Setup") -> bool:
        """Whether this reads the same tokens, or the same chat with more messages."""
        so_far = replace(self, messages=self.messages[: len(earlier.messages)])
        return so_far.source == earlier.source and self.users_model is earlier.users_model

    def differs_only_in_changes(self, other: "Setup") -> bool:
        """Of two lanes."""
        ours, theirs = (replace(x, policy=with_changes(x.policy, [])).key for x in (self, other))
        return ours == theirs

    def continues(self, earlier: "Setup") -> bool:
        """Whether this is the same run, or the same chat with more messages."""
        return replace(self, messages=self.messages[: len(earlier.messages)]).key == earlier.key
