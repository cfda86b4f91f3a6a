import pytest
import torch

from spectre.cpu import avx2

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


WEIGHT = random(80, 104).bfloat16()


def test_it_was_built():
    assert avx2.is_available()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 13, 96, 97, 200])
def test_matches_float64(monkeypatch, rows, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, bias = random(rows, 104), random(80)
    expected = x.double() @ WEIGHT.double().T + bias
    torch.testing.assert_close(avx2.pack(WEIGHT, bias)(x), expected.float(), rtol=0, atol=3e-5)


def test_a_row_has_the_same_bits_in_any_batch():
    linear, x = avx2.pack(WEIGHT, None), random(101, 104)
    whole = linear(x)
    for count in range(1, 14):
        assert torch.equal(linear(x[-count:]), whole[-count:])


def test_takes_strided_and_stacked_rows():
    linear, x = avx2.pack(WEIGHT, None), random(2, 3, 208)[..., ::2]
    assert torch.equal(linear(x), linear(x.reshape(6, 104).clone()).view(2, 3, 80))


@pytest.mark.parametrize("rows", [random(2, 96), random(2, 104).half()])
def test_refuses_rows_that_it_would_read_past(rows):
    with pytest.raises(ValueError, match="float32 rows of 104 inputs"):
        avx2.pack(WEIGHT, None)(rows)


def test_fits_only_whole_lines_of_exact_weights():
    assert avx2.fits(WEIGHT)
    assert avx2.fits(WEIGHT.float())
    for weight in (WEIGHT[:72], WEIGHT[:, :100], random(80, 104), random(80, 104).half()):
        assert not avx2.fits(weight)
