"""What code can read, set and observe of an Explorer. The values live in its session."""

import os
from collections.abc import Callable
from typing import Any

import traitlets

from explorer import checks, reader
from explorer.app.state.head_step import Head
from explorer.app.state.session import Session
from explorer.app.state.setup import Document, GivenModel, WhatIf, is_own
from explorer.policies import Policy
from explorer.policies.changes import changes_between


class SessionTrait(traitlets.Any):
    """Holds no value of its own, so that it cannot disagree with the screen."""

    def __init__(
        self,
        read: Callable[[Session], Any],
        write: Callable[[Session, Any], None],
        needs_run: bool = False,
    ) -> None:
        """`needs_run`: a value can be checked only against a loaded model or its tokens."""
        super().__init__()
        self.read, self._write, self._needs_run = read, write, needs_run

    def get(self, obj: Any, cls: Any = None) -> Any:
        with obj.session.lock:
            return self.read(obj.session)

    def set(self, obj: Any, value: Any) -> None:
        session = obj.session
        if self._needs_run and (session.shown is None or session.stale or session.playhead.opening):
            obj._settle()  # noqa: SLF001
        with session.changing():
            if _is_users_code(value):  # which may have changed, even within one cell
                session.begin_epoch(is_asked_for=True)
            if value != self.read(session):
                self._write(session, value)
        self.publish(obj)

    def publish(self, obj: Any) -> None:
        """Tell the observers, if the value is not the one that they last heard."""
        with obj.session.lock:
            old, new = obj.published.get(self.name), self.read(obj.session)
            obj.published[self.name] = new
        if new != old:
            obj.notify_change(
                traitlets.Bunch(name=self.name, old=old, new=new, owner=obj, type="change")
            )


def _is_users_code(value: Any) -> bool:
    return is_own(value) if isinstance(value, Policy) else hasattr(value, "hf_model")


def given_model(model: Any) -> GivenModel:
    if isinstance(model, str | os.PathLike):
        return GivenModel(os.fspath(model))
    from explorer.core.checked_model import require_model  # and torch, which a name can do without

    return GivenModel(require_model(model).name, model)


def document_of(text: Any) -> Document:
    if not isinstance(text, str):
        raise ValueError(f"text must be a str, not a {type(text).__name__}")
    reader.check_length(text)
    return Document("Your text", reader.clean(text, "text"))


def _model(session: Session) -> Any:
    return None if session.replaying else session.setup.users_model or session.setup.model


def _set_model(session: Session, model: Any) -> None:
    given = given_model(model)
    session.change(model=given.name, given=given)


def _text(session: Session) -> str | None:
    """The text that is being read, and so None in Generate, in Chat and for a saved run."""
    reads = session.setup.mode == "Read" and not session.replaying
    return session.setup.document.text if reads else None


def _policy(session: Session) -> Policy | None:
    if session.replaying and session.shown:
        return session.shown.main.built_in_policy
    return session.setup.policies[0]


def _set_policy(session: Session, policy: Any) -> None:
    _take_policy(session, "policy", policy)
    if session.setup.mode == "Chat":  # where the changes were read as a part of the policy
        session.change(policy=policy, what_if=WhatIf())
    else:
        session.change(policy=policy)


def _compare_with(session: Session) -> Policy | None:
    policies = session.setup.policies
    return policies[1] if len(policies) > 1 and not session.replaying else None


def _set_compare_with(session: Session, policy: Any) -> None:
    if policy is not None:
        _take_policy(session, "compare_with", policy)
    if session.setup.mode == "Chat":
        raise ValueError("a chat cannot be compared: its replies would differ in length")
    if changes := changes_between(session.setup.policy, policy):
        session.change(rival=None, what_if=WhatIf(tuple(changes), is_from_code=True))
    else:
        session.change(rival=policy, what_if=WhatIf())


def _take_policy(session: Session, name: str, policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise ValueError(f"{name} must be a Policy, not a {type(policy).__name__}")
    if session.replaying:
        raise ValueError(f"{name} cannot be set while a saved run is on show")
    session.choices.offer(policy)


def _layer(session: Session) -> int | None:
    return session.shown.info.layer_numbers[session.head.layer] if session.shown else None


def _set_layer(session: Session, layer: Any) -> None:
    if shown := session.shown:
        session.page_state.pick(Head(shown.info.row_of(layer), session.head.head), shown.info)


def _set_head(session: Session, head: Any) -> None:
    if shown := session.shown:
        head = checks.whole("head", head, 0, shown.info.heads - 1)
        session.page_state.pick(Head(session.head.layer, head), shown.info)


def _set_step(session: Session, step: Any) -> None:
    last = session.last_step
    session.seek(checks.whole("step", step, 0, float("inf") if last is None else last))


MODEL = SessionTrait(_model, _set_model)
TEXT = SessionTrait(_text, lambda session, text: session.read(document_of(text)))
POLICY = SessionTrait(_policy, _set_policy)
COMPARE_WITH = SessionTrait(_compare_with, _set_compare_with)
LAYER = SessionTrait(_layer, _set_layer, needs_run=True)
HEAD = SessionTrait(lambda x: x.head.head if x.shown else None, _set_head, needs_run=True)
STEP = SessionTrait(lambda x: x.playhead.goal if x.shown else None, _set_step, needs_run=True)
ALL = MODEL, TEXT, POLICY, COMPARE_WITH, LAYER, HEAD, STEP
