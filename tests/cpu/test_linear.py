import pytest
import torch

from spectre.cpu import linear
from spectre.cpu.linear import pack_linear, survives_float16


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_exact(weight, bias, rows=5):
    x = random(rows, weight.shape[1])
    expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    error = pack_linear(weight, bias)(x) - expected
    # Rounding the weights to float16 would give 2e-4.
    assert error.norm() < 1e-5 * expected.norm()


WEIGHTS = {
    "float16": random(70, 96).half(),
    "bfloat16": (0.05 * random(70, 96)).bfloat16(),
    "bfloat16 held as float32": random(70, 96).bfloat16().float(),
    "float32": random(70, 96),
    "too large for float16": (1e6 * random(70, 96)).bfloat16(),
    "too small for float16": (1e-7 * random(70, 96)).bfloat16(),
}


@pytest.mark.parametrize("rows", [1, 4, 16, 130])
@pytest.mark.parametrize("name", WEIGHTS)
def test_keeps_float32_precision(name, rows):
    assert_exact(WEIGHTS[name], None, rows)


def test_half_precision_checkpoints_take_the_half_sized_packing():
    fitting = [name for name, weight in WEIGHTS.items() if survives_float16(weight)]
    assert fitting == ["float16", "bfloat16", "bfloat16 held as float32"]


@pytest.mark.parametrize("threads", [1, 2])
def test_panels_keep_outputs_and_bias_in_order(monkeypatch, threads):
    monkeypatch.setattr(linear, "_SPLIT_ELEMENTS", 1)
    monkeypatch.setattr(linear, "_PANEL_OUTPUTS", 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_exact(WEIGHTS["bfloat16"], random(70))


@pytest.mark.parametrize("has_onednn", [True, False])
def test_works_without_fbgemm(monkeypatch, has_onednn):
    monkeypatch.setattr(linear, "has_fbgemm", lambda: False)
    if not has_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert_exact(WEIGHTS["bfloat16"], random(70))
