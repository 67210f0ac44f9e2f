"""What the user has asked to see."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer.bundle import SAMPLES, sample_text
from explorer.decoders import Decoder, Greedy, Sample
from explorer.policies import Policy, Sink
from explorer.policies.changes import changes_between, with_changes
from explorer.policies.wrapper import Change, wrappers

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


@dataclass(frozen=True)
class Document:
    name: str
    text: str = field(repr=False)
    note: str = ""

    @classmethod
    def sample(cls, name: str = "story") -> "Document":
        return cls(SAMPLES[name], sample_text(name))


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
class Setup:
    model: str = MODELS[0]
    given: GivenModel = GivenModel()
    # It goes up whenever the user's code may have run. A user's policy or hook can depend on
    # anything in the kernel, so its results hold only for the epoch in which they were computed.
    epoch: int = 0
    policy: Policy = field(default_factory=lambda: Sink(4, 60))
    rival: Policy | None = None  # shown beside `policy`
    mode: str = "Read"
    document: Document = field(default_factory=Document.sample)
    prompt_tokens: int = 160  # how much of the document is the prompt, if the policy needs one
    prompt: str = "Once upon a time, in a small village by the sea, there lived"
    system: str = ""  # a chat's system prompt; without one, the template may add its own
    pins_system: bool = False
    messages: tuple[str, ...] = ()
    decoder: Decoder = field(default_factory=Greedy)

    @property
    def policies(self) -> list[Policy]:
        return [self.policy] if self.rival is None else [self.policy, self.rival]

    @property
    def changes(self) -> list[Change]:
        """The pins and knock-outs that make the rival of the policy, if that is all that it is."""
        return changes_between(self.policy, self.rival)

    @property
    def lanes(self) -> list["Setup"]:
        """One setup for each policy on show."""
        return [replace(self, policy=policy, rival=None) for policy in self.policies]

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
        given = {"Read": self.document, "Generate": self.prompt, "Chat": chat}
        return self.model, self.mode, given[self.mode]

    @property
    def key(self) -> tuple[Any, ...]:
        """Setups with the same key give the same runs."""
        policies = self.policies
        code = self.model_key, policies, self.epoch if self.runs_user_code else None
        if self.mode != "Read":
            return *self.source, *code, self.decoder, self.mode == "Chat" and self.pins_system
        cut = any(policy.rules.needs_prompt for policy in policies)
        return *self.source, *code, cut and self.prompt_tokens

    def differs_only_in_changes(self, other: "Setup") -> bool:
        """Of two lanes."""
        ours, theirs = (replace(x, policy=with_changes(x.policy, [])).key for x in (self, other))
        return ours == theirs

    def continues(self, earlier: "Setup") -> bool:
        """Whether this is the same run, or the same chat with more messages."""
        return replace(self, messages=self.messages[: len(earlier.messages)]).key == earlier.key
