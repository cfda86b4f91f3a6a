"""Which requests get drafts. Nothing of the others is sent to a drafter."""

from __future__ import annotations

from typing import Any

from spectre.host import HEALTH_CHECK_RID_PREFIX, BaseGrammarObject

_WARM_UP_TOKENS = 8


class Traffic:
    """Tells users' requests from those that the server sends itself."""

    def __init__(self, expects_warm_up: bool) -> None:
        self._expects_warm_up = expects_warm_up

    def includes(self, req: Any) -> bool:
        if req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            return False
        # Nothing marks SGLang's warm-up but its place and its length.
        is_warm_up = self._expects_warm_up and req.sampling_params.max_new_tokens == _WARM_UP_TOKENS
        self._expects_warm_up = False
        return not is_warm_up


def reason_to_go_without_drafts(req: Any) -> str | None:
    params = req.sampling_params
    # Anything but a plain yes counts as opting out, since this switch guards privacy.
    if (params.custom_params or {}).get("spectre", True) not in (True, "true"):
        return "opted_out"
    if params.max_new_tokens - len(req.output_ids) <= 2:
        return "short"
    if req.return_sampling_mask:
        return "sampling_mask"
    if req.custom_logit_processor:
        return "custom_logit_processor"
    if req.multimodal_inputs is not None or req.input_embeds is not None:
        return "multimodal"
    if req.grammar is not None and not _can_roll_back(req.grammar):
        return "grammar_backend"
    return None


def _can_roll_back(grammar: Any) -> bool:
    inner = getattr(grammar, "grammar", None)  # the one inside a reasoning wrapper
    if isinstance(inner, BaseGrammarObject):
        grammar = inner
    return type(grammar).rollback is not BaseGrammarObject.rollback
