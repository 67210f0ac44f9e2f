"""What else changes when the user changes a setting.

A change to a token belongs to its text, and leaving something gives back what was there before.
"""

from dataclasses import replace

from explorer.app.state.choices import stored_as
from explorer.app.state.setup import MODELS, SAMPLING, Setup
from explorer.decoders import Decoder, Greedy, Sample
from explorer.policies import Policy
from explorer.policies.quantized import stored_in


def with_consequences(setup: Setup, before: Setup) -> Setup:
    """Return `setup`, which the user has just made of `before`, with all that follows from it."""
    if setup.rival is before.rival:
        setup = replace(setup, rival=_following_rival(setup.policy, before))
    if setup.mode != before.mode:
        setup = _entering_mode(setup, before)
    elif setup.model != before.model:
        # Whether another decoder suits the new model is not known, and its control is out of sight.
        left = setup.decoders_left.items()
        usable = {mode: each for mode, each in left if isinstance(each, Greedy | Sample)}
        setup = replace(setup, decoders_left=usable)
    if _reads_another_chat(setup, before):
        instruct = f"{setup.model}-Instruct"  # which has a chat template
        setup = replace(setup, model=instruct if instruct in MODELS else setup.model)
    if setup.what_if is before.what_if and not setup.has_text_of(before):
        stays = setup.what_if.is_from_code and setup.mode != "Chat"
        setup = setup if stays else setup.without_changes()
    return setup


def _following_rival(policy: Policy, before: Setup) -> Policy | None:
    """Return the second policy. One that differs only in its rounding follows the sliders."""
    rival = before.rival
    if rival is None or rival == before.policy:
        return rival
    if rival == stored_in(before.policy, None):
        return stored_in(policy, None)
    if before.what_if.is_swapped and before.policy == stored_in(rival, None):
        return stored_as(policy, rival)
    return rival


def _entering_mode(setup: Setup, before: Setup) -> Setup:
    """Each mode has its own decoder."""
    decoder = before.decoders_left.get(setup.mode)
    if decoder is None or not _suits(decoder, setup):
        decoder = SAMPLING if setup.mode == "Generate" else Greedy()
    left = {**before.decoders_left, before.mode: before.decoder}
    return replace(setup, decoder=decoder, decoders_left=left)


def _reads_another_chat(setup: Setup, before: Setup) -> bool:
    if setup.mode == "Read":
        is_another = (setup.document, setup.row) != (before.document, before.row)
        return is_another and bool(setup.text.messages)
    return setup.mode == "Chat" != before.mode


def _suits(decoder: Decoder, setup: Setup) -> bool:
    try:
        for policy in setup.policies:
            decoder.check(policy)
    except ValueError:
        return False
    return True
