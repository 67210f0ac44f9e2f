"""The controls of the cache policy and its rival: which, its fields, and what is around it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from explorer.app.controls.chips import policy_chips, what_if_chips
from explorer.app.controls.control import Act, Control, button, choice, named
from explorer.app.controls.knobs import knobs, slider
from explorer.app.state import choices, what_if
from explorer.app.state.choices import SHARING
from explorer.app.state.page_state import LIVE
from explorer.app.state.session import Session
from explorer.policies import PerHead, Policy, Shifted, name_of
from explorer.policies.changes import changes_in, with_changes
from explorer.policies.formats import FORMATS
from explorer.policies.quantized import stored_in
from explorer.settings import Knob

_PROMPT = Knob("Tokens that are read as the prompt", least=8, slider=2048)


def policy_controls(session: Session) -> Iterator[Control]:
    setup, page_state, shown = session.setup, session.page_state, session.shown
    if session.replaying and shown:
        known = shown.main.built_in_policy
        saved = _controls(session, "policy", known) if known else ()
        yield from (replace(control, disabled=True) for control in saved)
        if known is None:
            yield Control("label", "saved policy", "Policy", value=shown.main.facts.label)
        return
    yield from _controls(session, "policy", setup.policy)
    if setup.mode == "Read" and setup.needs_prompt:
        act = partial(_set_prompt, session)
        yield replace(slider("prompt", "Prompt", _PROMPT, setup.prompt_length, act), look="short")
    fold = partial(setattr, page_state, "more", not page_state.more)
    about = "Store the cache in another format, share it out, or shift its positions"
    yield replace(
        button("Less" if page_state.more else "More", fold, help=about, look="quiet"), id="More"
    )
    if page_state.more:
        about = "As a file, which Open file and the command line take"
        yield Control("errand", "policy file", "Download policy", value="policy", help=about)
    if page_state.tab == LIVE and setup.mode != "Chat" and len(setup.policies) == 1:
        yield _rival_picker(session)
        if setup.policy.rules.format:
            beside = partial(session.change, rival=stored_in(setup.policy, None))
            yield button("Beside unrounded", beside, look="quiet", heir="rival.against")
        if setup.policy.rules.positions and setup.mode == "Read":
            tip = "Try it: drag Sinks to 0" if setup.policy.rules.sinks else "Now drag Sinks back"
            yield Control("label", "tip", "", value=tip, look="tip")


def rival_controls(session: Session) -> Iterator[Control]:
    setup = session.setup
    if session.replaying:
        return
    rival = setup.policies[1] if len(setup.policies) > 1 else None
    if rival and session.page_state.tab != LIVE:
        yield Control("label", "rival.elsewhere", "On the Live tab, against", value=rival.label)
    elif setup.what_if.changes:
        yield Control("label", "rival.changed", "", value="What if")
        yield from what_if_chips(session)
        yield Control("errand", "python", "Copy as Python", value="python", look="quiet")
    elif rival:
        picker, *others = _controls(session, "rival", rival)
        yield replace(picker, id="rival.against", label="Against")
        yield from (replace(each, name=f"{each.label}, second policy") for each in others)
    if rival and setup.what_if.changes:
        words = "Back to the comparison" if setup.rival else "Stop comparing"
        yield button(words, partial(what_if.leave, session), look="quiet", heir="rival")
    elif rival:
        stop = partial(session.change, rival=None)
        yield button("Stop comparing", stop, look="quiet", heir="rival")


def _rival_picker(session: Session) -> Control:
    """A policy is compared with its own kind at half its size."""
    policy, headings = with_changes(session.setup.policy, []), session.choices.headings()
    own = name_of(type(policy.unwrapped))

    def pick(name: str) -> None:
        size = policy.size or session.size
        if name:
            size = max(1, size // 2) if name == own else size
            session.change(rival=session.choices.switch(policy, name, size))

    can_halve = policy.size and not isinstance(policy.unwrapped, PerHead)
    texts = {"": "Compare with…"} | named(x for x in headings if x != own or can_halve)
    more = {"name": "Compare with", "look": "quiet", "heir": "rival.against"}
    return choice("select", "rival", "", texts, "", pick, headings, **more)


def _set_prompt(session: Session, tokens: int) -> None:
    without_own = replace(session.setup.what_if, prompt_tokens=None)
    session.change(prompt_tokens=_PROMPT.check("Prompt", tokens), what_if=without_own)


def _picker(session: Session, field: str, policy: Policy, use: Act) -> Control:
    def pick(name: str) -> None:
        use(session.choices.switch(policy, name, policy.size or session.size))

    headings, name = session.choices.headings(), name_of(type(policy.unwrapped))
    headings.setdefault(name, policy.unwrapped.picker_group)  # a `PerHead` that was just opened
    return choice("select", field, "Policy", named(headings), name, pick, headings)


def _controls(session: Session, field: str, whole: Policy) -> Iterator[Control]:
    """`field` is the policy's name in the setup."""
    info, policy = session.shown and session.shown.info, with_changes(whole, [])

    def use(new: Policy) -> None:
        session.change(**{field: with_changes(new, changes_in(whole))})

    def turn(kind: type, values: dict[str, Any]) -> None:
        use(choices.adjusted(policy, kind, values))

    def wording(name: str, value: Any) -> str:
        if name == "positions" and info and info.learned_positions and value == "shifted":
            return "shifted (runs as stale)"
        return str(value)

    yield _picker(session, field, policy, use)
    if isinstance(policy.unwrapped, PerHead):  # its capacities have no sliders
        yield Control("label", f"{field}.by_head", "", value=policy.unwrapped.label)
    shared = choices.sharings(policy)
    for part in (policy.unwrapped, *shared):
        groups = info.layers * info.groups if info else 0
        for control in knobs(part, partial(turn, type(part)), groups, wording):
            yield replace(control, id=f"{field}.{control.id}")

    ways = {name: kind for name, kind in SHARING.items() if kind.suits(policy)}
    way = next((name for name, kind in ways.items() if shared and type(shared[-1]) is kind), "")
    if ways and (way or session.page_state.more):
        texts, about = {"": "as usual", **named(ways)}, "How the capacity is shared out"
        share = partial(choices.with_sharing, policy)
        yield choice(
            "select", f"{field}.share", "Share", texts, way, lambda x: use(share(x)), help=about
        )
    rules = policy.rules
    if rules.renumbers or (
        session.page_state.more and not (rules.foreseeable or rules.numbering.moves_keys)
    ):
        shift, about = partial(choices.with_shifting, policy), Shifted.summary
        yield Control(
            "tick",
            f"{field}.shift",
            "Shifted",
            lambda on: use(shift(on)),
            rules.renumbers,
            help=about,
        )
    if (stored := rules.format) or session.page_state.more:
        yield choice(
            "select",
            f"{field}.format",
            "Format",
            {"": "unrounded", **named(FORMATS)},
            stored.name if stored else "",
            lambda name: use(stored_in(policy, name)),
            {name: ", ".join(each.engines) or "No engine" for name, each in FORMATS.items()},
            help=stored.summary if stored else "Round keys and values as a serving engine does",
        )
    yield from policy_chips(session, field, whole)
