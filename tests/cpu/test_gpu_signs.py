"""Machines on which torch finds no GPU. A server and `spectre serve` must judge each alike."""

from types import SimpleNamespace

import pytest
import torch

import spectre.cpu
from spectre.cpu import activation, gpu_signs
from spectre.launch import machine

H100, MI300, RADEON = ("0x10de", "0x030200"), ("0x1002", "0x120000"), ("0x1002", "0x030000")
INTEL_GRAPHICS, NVIDIA_BRIDGE = ("0x8086", "0x030000"), ("0x10de", "0x060400")


@pytest.fixture
def make_machine(tmp_path, monkeypatch):
    def make(card=None, driver=None, node=None, container=False, rocm=False, **variables):
        files = {"proc/self/mounts": "udev /dev devtmpfs rw 0 0\n" + "tmpfs /dev tmpfs rw 0 0\n" * container}
        slot = "sys/bus/pci/devices/0000:17:00.0"
        if card:
            files |= {f"{slot}/vendor": f"{card[0]}\n", f"{slot}/class": f"{card[1]}\n"}
        if node:
            files[f"dev/{node}"] = ""
        if rocm:
            files["torch/lib/libtorch_hip.so"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        if driver:
            (tmp_path / slot / "driver").symlink_to(f"../../drivers/{driver}")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for vendor in ("CUDA", "HIP", "ROCR", "NVIDIA", "AMD"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("SGLANG_PLATFORM", raising=False)
    monkeypatch.setattr(gpu_signs, "_ROOT", tmp_path)
    monkeypatch.setattr(gpu_signs, "find_spec", lambda _: SimpleNamespace(origin=tmp_path / "torch/x.py"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "gpu_names", list)
    activation._explain_once.cache_clear()
    return make


@pytest.mark.parametrize(
    ("facts", "sign"),
    [
        ({"card": H100}, "PCI device 0000:17:00.0"),
        ({"card": H100, "driver": "nvidia", "CUDA_VISIBLE_DEVICES": "0,1"}, "PCI device"),
        ({"container": True, "node": "nvidia3", "NVIDIA_VISIBLE_DEVICES": "void"}, "/dev/nvidia3"),
        ({"container": True, "NVIDIA_VISIBLE_DEVICES": "GPU-5f2a"}, "NVIDIA_VISIBLE_DEVICES=GPU-5f2a"),
        ({"card": MI300}, "PCI device"),
        ({"card": RADEON, "rocm": True}, "PCI device"),
        ({"container": True, "node": "kfd", "rocm": True}, "/dev/kfd"),
    ],
    ids=str,
)
def test_a_broken_gpu_is_no_reason_to_use_the_cpu(make_machine, monkeypatch, caplog, facts, sign):
    make_machine(**facts)
    assert spectre.cpu.activate() is None and spectre.cpu.activate() is None
    (warning,) = caplog.messages
    assert sign in warning and "SGLANG_PLATFORM=spectre_cpu" in warning
    with pytest.raises(RuntimeError, match=f"{sign}.*SGLANG_PLATFORM=spectre_cpu"):
        machine.visible_gpus()
    monkeypatch.setenv("SGLANG_PLATFORM", "spectre_cpu")
    assert spectre.cpu.activate() and machine.visible_gpus() == ()


@pytest.mark.parametrize(
    "facts",
    [
        {"card": INTEL_GRAPHICS},
        {"card": RADEON, "node": "kfd"},
        {"card": NVIDIA_BRIDGE},
        {"card": H100, "driver": "vfio-pci"},
        {"card": H100, "container": True, "NVIDIA_VISIBLE_DEVICES": "all"},
        {"card": H100, "container": True, "node": "nvidiactl", "NVIDIA_VISIBLE_DEVICES": "none"},
        *({"card": H100, "node": "nvidia0", "CUDA_VISIBLE_DEVICES": v} for v in ("", "-1", "NoDevFiles")),
        {"card": MI300, "node": "kfd", "rocm": True, "HIP_VISIBLE_DEVICES": "-1"},
    ],
    ids=str,
)
def test_the_cpu_serves_where_no_gpu_was_meant(make_machine, facts):
    make_machine(**facts)
    assert spectre.cpu.activate() and machine.visible_gpus() == ()


@pytest.mark.parametrize("variables", [{"SGLANG_PLATFORM": "spectre_cpu"}, {"CUDA_VISIBLE_DEVICES": "none"}])
def test_working_gpus_can_be_declined(make_machine, monkeypatch, variables):
    make_machine(H100, **variables)
    monkeypatch.setattr(machine, "gpu_names", lambda: ["H100"])
    assert machine.visible_gpus() == ()


def test_working_amd_cards_are_used(make_machine, monkeypatch):
    make_machine(MI300, rocm=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert machine.visible_gpus() == ("0", "1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "6,4")
    _, drafter = machine.place_pair(machine.visible_gpus(), ())
    assert drafter.environment() == {"CUDA_VISIBLE_DEVICES": "4", "HIP_VISIBLE_DEVICES": "4"}
