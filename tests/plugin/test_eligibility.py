"""Which requests go without drafts, on SGLang's own request objects."""

from types import SimpleNamespace

import pytest


def reason(changes=None, **sampling):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    from spectre.plugin.target.eligibility import reason_to_go_without_drafts

    req = Req("id", "", [1, 2, 1_000_000], SamplingParams(**{"max_new_tokens": 50, **sampling}))
    for name, value in (changes or {}).items():
        setattr(req, name, value)
    return reason_to_go_without_drafts(req)


@pytest.mark.parametrize(
    ("changes", "sampling", "expected"),
    [
        ({}, {"temperature": 0.7, "top_p": 0.9, "logit_bias": {"5": 1}}, None),
        ({}, {"custom_params": {"spectre": True}}, None),
        ({}, {"custom_params": {"spectre": "off"}}, "opted_out"),
        ({}, {"custom_params": {"spectre": "baseline"}}, "opted_out"),
        ({}, {"max_new_tokens": 1}, "short"),
        ({}, {"repetition_penalty": 1.1}, None),
        ({}, {"min_new_tokens": 3}, None),
        ({"return_sampling_mask": True}, {}, "sampling_mask"),
        # An image's placeholder ids lie far past any embedding.
        ({"multimodal_inputs": object()}, {}, None),
        ({"input_embeds": [[0.0]]}, {}, "multimodal"),
        ({"positional_embed_overrides": object()}, {}, "multimodal"),
        ({"custom_logit_processor": "any"}, {}, "custom_logit_processor"),
    ],
)
def test_the_reason(changes, sampling, expected):
    assert reason(changes, **sampling) == expected


def test_a_grammar_that_cannot_roll_back_gets_no_drafts():
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject

    assert reason({"grammar": BaseGrammarObject()}) == "grammar_backend"


@pytest.mark.parametrize(
    ("warms_up", "expected"), [(True, [False, False, True]), (False, [False, True, True])]
)
def test_health_probes_and_the_warm_up_are_not_traffic(warms_up, expected):
    from spectre.plugin.target.eligibility import Traffic

    traffic, params = Traffic(warms_up), SimpleNamespace(max_new_tokens=8, custom_params=None)
    requests = [SimpleNamespace(rid=rid, sampling_params=params) for rid in ("HEALTH_CHECK_1", "a", "b")]
    assert list(map(traffic.includes, requests)) == expected


@pytest.mark.parametrize(
    ("word", "is_traffic"), [("baseline", False), (False, True), (True, True), ([], True)]
)
def test_a_baseline_is_not_traffic_but_a_user_who_opts_out_is(word, is_traffic):
    from spectre.plugin.target.eligibility import Traffic

    params = SimpleNamespace(max_new_tokens=8, custom_params={"spectre": word})
    assert Traffic(False).includes(SimpleNamespace(rid="a", sampling_params=params)) == is_traffic
