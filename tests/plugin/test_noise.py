"""The shared noise itself, and what a drafter makes of it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from spectre.cpu import kernels
from spectre.draft.engine import Guide, Guided
from spectre.link.protocol import MAX_TEMPERATURE, Sampling
from spectre.plugin import noise
from spectre.plugin.draft.sampling import DraftSampling

ROWS, COLUMNS = 1024, 2048
STEPS = torch.arange(ROWS)
SAME = torch.zeros_like(STEPS)
NEIGHBOURS = {
    "keys": (1 + STEPS, SAME),
    "high bits of keys": (1 + (STEPS << 32), SAME),
    "positions": (SAME + 1, STEPS),
    "a key up and a position down": (1 + STEPS, ROWS - STEPS),
}


@pytest.mark.parametrize("rows", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_neighbours_are_independent_exponentials(rows):
    numbers = noise.exponential(*rows, COLUMNS).double().numpy()
    cells = np.minimum(-np.expm1(-numbers) * 16, 15).astype(int)
    winners = numbers.reshape(ROWS, -1, 16).argmin(axis=2)
    for first, second in (
        (cells[::2], cells[1::2]),
        (cells[:, ::2], cells[:, 1::2]),
        (cells[::2, ::2], cells[1::2, 1::2]),
        (cells[::2, 1::2], cells[1::2, ::2]),
        (winners[::2], winners[1::2]),
    ):
        assert stats.chisquare(np.bincount((16 * first + second).ravel(), minlength=256)).pvalue > 1e-4
    # A rare token needs a small number.
    edges = np.array([0, 1e-5, 1e-4, 1e-3, 1e-2, 1, 5, 8, 11, np.inf])
    expected = numbers.size * np.diff(stats.expon.cdf(edges))
    assert stats.chisquare(np.histogram(numbers, edges)[0], expected).pvalue > 1e-4


def test_the_extreme_hashes_give_positive_finite_numbers(monkeypatch):
    words = torch.tensor([[0, 1, 2**32 - 1]]).to(torch.uint32)
    monkeypatch.setattr(kernels, "murmur_hash32", lambda *_: words)
    least, second, most = noise.exponential(SAME[:1], SAME[:1], 3)[0].tolist()
    assert (least, second) == pytest.approx((2**-33, 3 * 2**-33), rel=1e-5, abs=0) and 15 < most < 17


def test_a_tokens_number_is_the_same_whichever_others_are_asked_for():
    keys, positions = torch.tensor([2**53 - 1, 7, 7]), torch.tensor([0, 100_000, 100_000])
    tokens = torch.tensor([[151_935, 0], [3, 9], [9, 49_151]])
    whole = noise.exponential(keys, positions, 151_936)
    assert torch.equal(noise.exponential(keys, positions, 151_936, tokens), whole.gather(1, tokens))
    assert torch.equal(noise.exponential(keys, positions, 300), whole[:, :300])


def test_off_the_cpu_sglangs_kernel_is_used_and_nothing_is_read(monkeypatch):
    def kernel(keys, positions, columns):
        assert keys.shape == positions.shape == (2,) and columns.dim() == 1
        return torch.empty(2, len(columns), dtype=torch.uint32, device="meta")

    monkeypatch.setattr(noise, "host", SimpleNamespace(murmur_hash32=kernel))
    rows, tokens = SAME[:2].to("meta"), torch.zeros(2, 5, dtype=torch.int32, device="meta")
    assert noise.exponential(rows, rows, 100).shape == (2, 100)
    assert noise.exponential(rows, rows, 100, tokens).shape == (2, 5)


def test_off_the_cpu_each_row_gets_the_numbers_of_its_own_tokens(monkeypatch):
    class Elsewhere(torch.Tensor):
        device = SimpleNamespace(type="cuda")

    def kernel(*inputs):
        assert inputs[2].dim() == 1
        return kernels.murmur_hash32(*(each.as_subclass(torch.Tensor) for each in inputs))

    monkeypatch.setattr(noise, "host", SimpleNamespace(murmur_hash32=kernel))
    keys, tokens = STEPS[:3], torch.tensor([[262_143, 0], [3, 9], [9, 5]])
    got = noise.exponential(keys.as_subclass(Elsewhere), keys, 100, tokens)
    assert torch.equal(got, noise.exponential(keys, keys, 100, tokens))


def drafted(logits, samplings, positions, guides=()):
    drafter, rows = DraftSampling(torch.zeros(len(samplings), 8, dtype=torch.int32), 8), range(len(samplings))
    for number, guide in enumerate(guides):
        drafter.set_guide(number, guide)
    for row, sampling in enumerate(samplings):
        if sampling:
            drafter.add(row, sampling)
    drafter.apply(logits := logits.clone(), list(rows), list(rows), positions)
    return logits


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_a_drafter_aims_at_the_targets_samples_and_knows_its_chances(temperature):
    torch.manual_seed(0)
    own, keys = 3 * torch.randn(ROWS, 200), 2**53 - 1 - STEPS
    targets = ((own + torch.randn_like(own)) / temperature).softmax(dim=1)
    samples = (targets / noise.exponential(keys, SAME + 40, 200)).argmax(dim=1)
    samplings = [Sampling(0, 0, 1, 0, temperature, key, offset=35) for key in keys.tolist()]
    chances, guesses = drafted(own, samplings, [5] * ROWS).softmax(dim=1).max(dim=1)
    is_right = (guesses == samples).float()
    assert is_right.mean() > (own.argmax(dim=1) == samples).float().mean() + 0.1 * temperature**2
    assert is_right[chances > 0.8].mean() > 0.85 and is_right[chances < 0.4].mean() < 0.45


def test_only_rows_with_a_temperature_get_noise():
    logits, hot = torch.randn(5, 100), Sampling(0, 0, 1, 0, MAX_TEMPERATURE, 9)
    # The last row is no draft's.
    got = drafted(logits, [None, hot, Sampling(0, 0, 1, 0), hot], [3] * 4)
    assert torch.equal(got[::2], logits[::2])
    assert torch.equal(got[1::2], drafted(logits[1::2], [hot, hot], [3, 3]))
    assert got[1].max() > 50


def test_a_token_that_the_target_lacks_gives_its_probability_to_its_head():
    odds = torch.tensor([0.3, 0.25, 0.15, 0.2, 0.1]).repeat(3, 1)
    guides = [Guide(np.array(heads), np.array(heads)) for heads in ([0, 1, 1, -1, 1], [0, 0, 2, 3, 4])]
    samplings = [Guided(0, 0, 1, 0, guide=1), None, Guided(0, 0, 1, 0, guide=0)]
    expected = [[0.55, 0, 0.15, 0.2, 0.1], odds[1].tolist(), [0.3, 0.5, 0, 0, 0]]
    assert torch.allclose(
        (drafted(odds.log() + 7, samplings, [3] * 3, guides) - 7).exp(), torch.tensor(expected)
    )


def test_noise_is_keyed_by_the_targets_ids():
    torch.manual_seed(0)
    logits, order = torch.randn(4, 200), torch.randperm(200)
    hot = [Sampling(0, 0, 1, 0, 1.0, key, 30) for key in range(4)]
    mixed = [hot[0], *(Guided(0, 0, 1, 0, 1.0, key, -2) for key in (1, 2)), hot[3]]
    own, expected = logits.clone(), drafted(logits, hot, [5] * 4)
    own[1:3], expected[1:3] = logits[1:3, order], expected[1:3, order]
    got = drafted(own, mixed, [5, 37, 37, 5], [Guide(np.arange(200), order.numpy())])
    assert torch.allclose(got, expected, atol=1e-5)
