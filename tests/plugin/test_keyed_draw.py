"""SGLang's own sampler, with the draws of some requests made from their keys."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chi2_contingency

from spectre import host
from spectre.host.release import VERSION
from spectre.link import protocol
from spectre.plugin import noise
from spectre.plugin.target import keyed_draw
from spectre.plugin.target.eligibility import sampling_of
from spectre.plugin.target.sampling import draw

VOCABULARY, DRAWS = 40, 6000
LOGITS = 1.5 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
LOGITS[3] = -torch.inf  # as a grammar leaves it
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7, "temperature": 1.4},
    {"min_p": 0.2},
    {"top_k": 9, "top_p": 0.6, "min_p": 0.1, "temperature": 2.0},
]


@pytest.fixture
def sampler(monkeypatch):
    from sglang.srt.layers import sampler as module
    from sglang.srt.runtime_context import get_context

    group = SimpleNamespace(world_size=1, device_group=None)
    alone = SimpleNamespace(tp_group=group, attn_tp_group=group)
    for user in (module, keyed_draw):
        monkeypatch.setattr(user, "get_parallel", lambda: alone)
    monkeypatch.setattr(keyed_draw.secrets, "randbelow", random.Random(0).randrange)
    torch.manual_seed(0)
    with get_context().override_server_args(sampling_backend="pytorch"):
        yield module.Sampler()


def request(is_drafted=True, **setting):
    req = host.Req("id", "", [1, 2, 3], host.SamplingParams(**setting))
    req.sampling = sampling_of(req, 3) if is_drafted else None
    return req


def sample(sampler, reqs, width, is_stock=False, masked=None):
    """Tokens [request, position], and the sampler's other outputs."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.sampling.sampling_params import TOP_K_ALL

    ks, ps, min_ps, temperatures = (
        torch.tensor([getattr(req.sampling_params, name) for req in reqs]).repeat_interleave(width)
        for name in ("top_k", "top_p", "min_p", "temperature")
    )
    needs = {"top_k": (ks != TOP_K_ALL).any(), "top_p": (ps < 1).any(), "min_p": (min_ps > 0).any()}
    info = SimpleNamespace(
        **dict(top_ks=ks, top_ps=ps, min_ps=min_ps, temperatures=temperatures[:, None], max_top_k=None),
        **dict.fromkeys(("sampling_seed", "sampling_seeds", "grammars", "has_custom_logit_processor")),
        **{f"need_{name}{'_sampling' * (VERSION == '0.5.23')}": need for name, need in needs.items()},
        **dict.fromkeys(("is_all_greedy", "all_greedy"), (ks == 1).all()),
        truncates=any(needs.values()),
        sampling_mask_batch_indices=masked,
        sampling_support_logprobs_capture_indices=None,
    )
    info.facts, positions = info, torch.arange(width).repeat(len(reqs))
    output = LogitsProcessorOutput(LOGITS.repeat(len(ks), 1))
    if is_stock:
        return sampler(output, info, True, [2] * len(ks), [None] * len(ks), positions).view(-1, width), output
    wishes = {"top_logprobs_nums": [2] * len(reqs), "token_ids_logprobs": [None] * len(reqs)}
    batch = SimpleNamespace(reqs=reqs, return_logprob=True, has_grammar=False, **wishes)
    return draw(sampler, batch, output, info, positions, width), output


def assert_one_distribution(first, second):
    counts = torch.stack([tokens.reshape(-1).bincount(minlength=VOCABULARY) for tokens in (first, second)])
    assert not (counts.sum(dim=0) > 15)[(counts == 0).any(dim=0)].any() and not counts[:, 3].any()
    assert chi2_contingency(counts[:, counts.sum(dim=0) > 15]).pvalue > 1e-4


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_frequencies_and_logprobs_are_sglangs(sampler, setting):
    reqs = [request(**setting) for _ in range(60)]
    tokens, output = sample(sampler, reqs, DRAWS // 60)
    assert_one_distribution(tokens, sample(sampler, reqs, DRAWS // 60, is_stock=True)[0])
    logprobs = (LOGITS / setting.get("temperature", 1)).log_softmax(dim=0)
    torch.testing.assert_close(output.next_token_logprobs, logprobs[tokens])
    assert torch.equal(tokens, sample(sampler, reqs, DRAWS // 60)[0])


@pytest.mark.parametrize("min_p", [0, 0.1])
def test_flashinfers_filters_keep_the_order_that_sglang_gives_them(sampler, monkeypatch, min_p):
    """Its kernels are stood in for. With min-p, SGLang 0.5 takes top-p of what top-k has left."""
    from sglang.srt.layers import sampler as module
    from sglang.srt.runtime_context import get_context

    def top_k(probs, ks):
        kept = probs * ((probs[:, None] > probs[..., None]).sum(dim=2) < ks[:, None])
        return kept / kept.sum(dim=1, keepdim=True)

    def top_p(probs, ps):
        kept = probs * (((probs[:, None] > probs[..., None]) * probs[:, None]).sum(dim=2) < ps[:, None])
        return kept / kept.sum(dim=1, keepdim=True)

    kernels = {
        "top_k_renorm_prob": top_k,
        "top_p_renorm_prob": top_p,
        "top_k_top_p_sampling_from_probs": lambda probs, ks, ps, **_: torch.multinomial(
            top_k(probs, ks) * (top_p(probs, ps) > 0), 1
        )[:, 0],
        "min_p_sampling_from_probs": lambda probs, least: torch.multinomial(
            probs * (probs >= probs.amax(dim=1, keepdim=True) * least[:, None]), 1
        )[:, 0],
    }
    for name, kernel in kernels.items():
        monkeypatch.setattr(module, name, kernel, raising=False)
    with get_context().override_server_args(sampling_backend="flashinfer"):
        reqs = [request(top_k=9, top_p=0.6, min_p=min_p, temperature=2.0)]
        tokens, _ = sample(sampler, reqs, 2000)
        assert_one_distribution(tokens, sample(sampler, reqs, 2000, is_stock=True)[0])
        assert torch.equal(tokens, sample(sampler, reqs, 2000)[0])


@pytest.mark.parametrize("others", [[{}], [{"top_k": 4}, {"temperature": 0}], SETTINGS], ids=str)
@pytest.mark.parametrize("setting", [{}, {"top_k": 7, "top_p": 0.9}], ids=str)
def test_a_key_gives_the_same_tokens_in_any_batch_and_others_keep_sglangs_draw(sampler, setting, others):
    keyed, unkeyed = request(**setting), [request(is_drafted=False, **other) for other in others]
    tokens, _ = sample(sampler, [*unkeyed, keyed], 2000)
    assert torch.equal(tokens[-1:], sample(sampler, [keyed], 2000)[0])
    for got, expected in zip(tokens, sample(sampler, unkeyed, 2000, is_stock=True)[0], strict=False):
        assert_one_distribution(got, expected)
    assert not torch.equal(tokens[0], sample(sampler, [*unkeyed, keyed], 2000)[0][0])


def test_a_sampling_mask_holds_its_requests_token_beside_a_keyed_request(sampler):
    reqs = [request(top_k=9), request(is_drafted=False, top_k=3)]
    for _ in range(10):
        tokens, output = sample(sampler, reqs, 1, masked=torch.tensor([1]))
        masks, best = output.sampling_mask_output, LOGITS.topk(3).indices
        assert masks.lengths.tolist() == [3] and masks.token_ids[0, :3].tolist() == best.tolist()
        expected = LOGITS[best].log_softmax(dim=0)[best == tokens[1]]
        torch.testing.assert_close(masks.selected_logprobs, expected)


def test_a_batch_with_no_key_makes_no_noise(sampler, monkeypatch):
    monkeypatch.delattr(noise, "exponential")
    for reqs in ([request(temperature=0)], [request(is_drafted=False), request(sampling_seed=1)]):
        state = torch.get_rng_state()
        tokens, _ = sample(sampler, reqs, 50)
        torch.set_rng_state(state)
        assert torch.equal(tokens, sample(sampler, reqs, 50, is_stock=True)[0])


def test_each_request_has_its_own_key_and_keeps_it(sampler):
    first, second, late = request(), request(), request(is_drafted=False)
    assert first.sampling.key != second.sampling.key
    sample(sampler, [first, late], 1)
    assert sampling_of(first, 3) == first.sampling and sampling_of(late, 3) is None


def test_an_images_tokens_shift_the_drafters_positions(sampler):
    assert sampling_of(request(), reply_start=1).offset == 2


def test_only_sglangs_own_random_draw_is_replaced(sampler, monkeypatch):
    from sglang.srt.runtime_context import get_context

    assert request(temperature=0).sampling is request(sampling_seed=0).sampling is None
    for flags in ({"enable_deterministic_inference": True}, {"sampling_backend": "ascend"}):
        with get_context().override_server_args(**{"sampling_backend": "pytorch", **flags}):
            assert request().sampling is None
    with get_context().override_server_args(sampling_backend="pytorch"):
        assert request().sampling
        monkeypatch.setitem(host.CUSTOM_SAMPLERS, "pytorch", object)
        assert request().sampling is None


def test_whatever_sglang_accepts_can_be_decoded(sampler):
    for temperature, penalty in itertools.product((True, 3, 1e-5, 1e300), (True, 1e-300)):
        req = request(temperature=temperature, repetition_penalty=penalty)
        req.sampling_params.verify(VOCABULARY)
        ask = protocol.Ask(1, [], sampling=[(1, req.sampling)])
        assert protocol.Decoder(VOCABULARY).decode(protocol.encode(ask)).sampling == ask.sampling
