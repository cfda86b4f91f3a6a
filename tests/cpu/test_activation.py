import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import spectre.cpu
from spectre.cpu import activation
from spectre.cpu.threads import thread_count
from spectre.host import release


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    for name in ("SGLANG_PLATFORM", "SGLANG_PLUGINS", "SGLANG_USE_CPU_ENGINE", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for backend in (torch.cuda, torch.xpu, torch.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    monkeypatch.setattr(activation, "sign_of_gpu", lambda: None)


def install_platform(monkeypatch, activate):
    plugin = SimpleNamespace(name="vendor", load=lambda: activate)
    monkeypatch.setattr(activation, "entry_points", lambda group: [plugin])


def test_activates_when_there_is_nothing_else():
    assert spectre.cpu.activate() == spectre.cpu.PLATFORM_CLASS


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps", "npu", "musa", "hpu", "mlu"])
def test_yields_to_an_accelerator_unless_named(monkeypatch, device):
    monkeypatch.setattr(torch, device, SimpleNamespace(is_available=lambda: True), raising=False)
    assert spectre.cpu.activate() is None
    monkeypatch.setenv("SGLANG_PLATFORM", "spectre_cpu")
    assert spectre.cpu.activate() is not None


def test_yields_to_sglangs_cpu_build_where_that_alone_chooses_its_platform(monkeypatch):
    monkeypatch.setattr(release, "DISTRIBUTION", "sglang-cpu")
    assert (spectre.cpu.activate() is None) == (release.VERSION == "1.0.1")


@pytest.mark.parametrize(("name", "value"), [("SGLANG_USE_CPU_ENGINE", "1"), ("SGLANG_PLATFORM", "vendor")])
def test_yields_to_another_choice_without_importing_or_setting_anything(name, value):
    script = (
        "import os, sys, spectre.cpu; before = dict(os.environ); spectre.cpu.register();"
        "print(spectre.cpu.activate(), before == os.environ, {'torch', 'sglang'} & set(sys.modules))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {name: value}, text=True
    )
    assert output.strip() == "None True set()"


def test_yields_to_another_platform_plugin_unless_it_is_filtered_out(monkeypatch):
    install_platform(monkeypatch, lambda: "vendor:Platform")
    assert spectre.cpu.activate() is None
    monkeypatch.setenv("SGLANG_PLUGINS", "spectre, spectre_cpu")
    assert spectre.cpu.activate() is not None


@pytest.mark.parametrize("activate", [lambda: None, lambda: 1 / 0], ids=["no hardware", "broken"])
def test_ignores_a_platform_plugin_that_does_not_activate(monkeypatch, activate):
    install_platform(monkeypatch, activate)
    assert spectre.cpu.activate() is not None


@pytest.mark.parametrize(
    ("requested", "ranks", "expected"), [("", 1, 6), ("", 2, 3), ("", 8, 1), ("4", 2, 4), ("0", 1, 6)]
)
def test_threads_follow_affinity_unless_requested(monkeypatch, requested, ranks, expected):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: [2, 3, 4, 5, 6, 7])
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    assert thread_count(ranks) == expected
