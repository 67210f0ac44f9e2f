"""The controls of the cache policy: which one, its fields, and what is wrapped around it."""

from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from explorer.app import assets
from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.controls.knobs import Knobs
from explorer.app.state.choices import SHARING, sharings
from explorer.app.state.session import Session
from explorer.app.state.setup import Setup
from explorer.core.policies import name_of


class GroupedDropdown(anywidget.AnyWidget):
    """ipywidgets' own has no headings."""

    _esm = assets.script("dropdown.js")
    description = traitlets.Unicode().tag(sync=True)
    groups: traitlets.List[list[Any]] = traitlets.List().tag(sync=True)  # [heading, options] pairs
    value = traitlets.Unicode().tag(sync=True)
    disabled = traitlets.Bool().tag(sync=True)


class PolicyControls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.picker = self.watch(GroupedDropdown(description="Policy"), session.choose_policy)
        self.knobs = Knobs(session)
        self.prompt_tokens = self.watch(
            w.IntSlider(min=8, max=2048, description="Prompt", tooltip="Tokens read as the prompt"),
            lambda tokens: session.change(prompt_tokens=tokens),
        )
        self.sharing = self.watch(
            w.Dropdown(description="Share", tooltip="How the capacity is shared out"),
            session.choose_sharing,
        )
        self.bits = self.watch(
            w.Dropdown(
                description="Bits",
                tooltip="Store keys and values rounded to this many bits",
                options=[("all", 0), ("8", 8), ("4", 4)],
            ),
            session.choose_bits,
        )
        parts = self.picker, self.knobs.box, styled(self.prompt_tokens, "sx-short")
        self.box = line(*parts, self.sharing, self.bits, name="sx-inline")

    def show(self, setup: Setup, disabled: bool, groups: int) -> None:
        policy, shared = setup.policy, sharings(setup.policy)
        self.knobs.show([policy.unwrapped, *shared], disabled, groups)
        ways = {name: kind for name, kind in SHARING.items() if kind.suits(policy)}
        with self.writing():
            self.picker.value = name_of(type(policy.unwrapped))
            self.prompt_tokens.value, self.bits.value = (
                setup.prompt_tokens,
                policy.storage_bits or 0,
            )
            self.sharing.options = [("as usual", ""), *((name, name) for name in ways)]
            used = (name for name, kind in ways.items() if shared and type(shared[-1]) is kind)
            self.sharing.value = next(used, "")
        reveal(self.sharing, bool(ways))
        for control in (self.picker, self.sharing, self.bits):
            control.disabled = disabled

    def sync(self, setup: Setup, replaying: bool) -> None:
        self.picker.groups = [list(group) for group in self.session.choices.groups().items()]
        prompted = setup.policy.cuts_prompt and setup.mode == "Read"
        reveal(self.prompt_tokens, prompted and not replaying)
