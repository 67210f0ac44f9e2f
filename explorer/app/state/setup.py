"""What the user has asked to see."""

from dataclasses import dataclass, field, replace
from typing import Any

from explorer.bundle import SAMPLES, sample_text
from explorer.core.decoders import Decoder, Greedy, Sample
from explorer.core.policies import Policy, Sink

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


@dataclass(frozen=True)
class Setup:
    model: str = MODELS[0]
    policy: Policy = field(default_factory=lambda: Sink(4, 60))
    rival: Policy | None = None  # shown beside `policy`
    mode: str = "Read"
    document: Document = field(default_factory=Document.sample)
    prompt_tokens: int = 160  # how much of the document is the prompt, if the policy cuts one
    prompt: str = "Once upon a time, in a small village by the sea, there lived"
    messages: tuple[str, ...] = ()
    decoder: Decoder = field(default_factory=Greedy)

    @property
    def policies(self) -> list[Policy]:
        return [self.policy] if self.rival is None else [self.policy, self.rival]

    @property
    def lanes(self) -> list["Setup"]:
        """One setup for each policy on show."""
        return [replace(self, policy=policy, rival=None) for policy in self.policies]

    @property
    def source(self) -> tuple[Any, ...]:
        """What is read. While this stays the same, so does the playhead."""
        given = {"Read": self.document, "Generate": self.prompt, "Chat": self.messages}
        return self.model, self.mode, given[self.mode]

    @property
    def key(self) -> tuple[Any, ...]:
        """Setups with the same key give the same runs."""
        policies = self.policies
        if self.mode != "Read":
            return *self.source, policies, self.decoder
        cut = any(policy.cuts_prompt for policy in policies)
        return *self.source, policies, cut and self.prompt_tokens

    def continues(self, earlier: "Setup") -> bool:
        """Whether this is the same run, or the same chat with more messages."""
        return replace(self, messages=self.messages[: len(earlier.messages)]).key == earlier.key
