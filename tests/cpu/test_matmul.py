import pytest
import torch

from spectre.cpu import matmul


@pytest.fixture(autouse=True, params=["AVX2", "AVX512"])
def instructions(request, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in (request.param, "AVX512"):
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(matmul, "_LANES", 8 if request.param == "AVX2" else 16)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


WEIGHT = random(160, 104).bfloat16()


def test_it_was_built():
    assert matmul.is_available()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 13, 14, 15, 96, 97, 200])
def test_matches_float64(monkeypatch, rows, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, bias = random(rows, 104), random(160)
    expected = x.double() @ WEIGHT.double().T + bias
    torch.testing.assert_close(matmul.pack(WEIGHT, bias)(x), expected.float(), rtol=0, atol=3e-5)


def test_a_row_has_the_same_bits_in_any_batch():
    linear, x = matmul.pack(WEIGHT, None), random(101, 104)
    whole = linear(x)
    for count in range(1, 30):
        assert torch.equal(linear(x[-count:]), whole[-count:])


def test_takes_strided_and_stacked_rows():
    linear, x = matmul.pack(WEIGHT, None), random(2, 3, 208)[..., ::2]
    assert torch.equal(linear(x), linear(x.reshape(6, 104).clone()).view(2, 3, 160))


@pytest.mark.parametrize("rows", [random(2, 96), random(2, 104).half()])
def test_refuses_rows_that_it_would_read_past(rows):
    with pytest.raises(ValueError, match="float32 rows of 104 inputs"):
        matmul.pack(WEIGHT, None)(rows)


def test_fits_only_whole_lines_of_exact_weights():
    assert matmul.fits(WEIGHT)
    assert matmul.fits(WEIGHT.float())
    for weight in (WEIGHT[:72], WEIGHT[:, :100], random(160, 104), random(160, 104).half()):
        assert not matmul.fits(weight)
