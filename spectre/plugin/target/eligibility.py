"""Which requests get drafts, and what a drafter learns of them. Of the others it learns nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spectre.host import HEALTH_CHECK_RID_PREFIX
from spectre.host.features import DECODED_PLAINLY
from spectre.link.protocol import MAX_TEMPERATURE, Sampling
from spectre.plugin.target.consent import Consent, consent_in
from spectre.plugin.target.keyed_draw import give_key

_WARM_UP_TOKENS = 8


class Traffic:
    """Tells users' requests from those that the server sends itself, and from a measurement's baseline."""

    def __init__(self, expects_warm_up: bool) -> None:
        self._expects_warm_up = expects_warm_up

    def includes(self, req: Any) -> bool:
        if req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            return False
        # Nothing marks SGLang's warm-up but its place and its length.
        is_warm_up = self._expects_warm_up and req.sampling_params.max_new_tokens == _WARM_UP_TOKENS
        self._expects_warm_up = False
        return not is_warm_up and consent_in(req.sampling_params.custom_params) != Consent.BASELINE


def reason_to_go_without_drafts(req: Any, needs_opt_in: bool = False) -> str | None:
    params = req.sampling_params
    if (consent := consent_in(params.custom_params)).is_no:
        return "opted_out"
    if needs_opt_in and consent != Consent.YES:
        return "not_opted_in"
    return next((plain.reason for plain in DECODED_PLAINLY if plain.applies(req)), None)


def text_of_prompt(req: Any, vocab_size: int) -> Sequence[int]:
    """SGLang puts a hash of each image in its place, as ids past the vocabulary. Not even that is sent."""
    if req.multimodal_inputs is None:
        return req.origin_input_ids
    return [token for token in req.origin_input_ids if token < vocab_size]


def sampling_of(req: Any, reply_start: int, is_keyed: bool = True) -> Sampling | None:
    """Only for a request that gets drafts. `reply_start` is the length of its prompt's text."""
    params = req.sampling_params
    # SGLang lets `true` pass for a number, and a drafter would then reject the whole batch's ask.
    terms = float(params.frequency_penalty), float(params.presence_penalty), float(params.repetition_penalty)
    if is_keyed and (key := give_key(req)):
        temperature = float(min(params.temperature, MAX_TEMPERATURE))
        return Sampling(*terms, reply_start, temperature, key, len(req.origin_input_ids) - reply_start)
    return None if terms == (0, 0, 1) else Sampling(*terms, reply_start)
