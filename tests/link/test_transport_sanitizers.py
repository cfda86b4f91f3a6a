"""Runs the transport's C++ core under AddressSanitizer with UBSan, and under ThreadSanitizer."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import zmq
from zmq.utils import z85

from tests.link.rig import Rig

ROOT = Path(__file__).parents[2]
SOURCES = [
    *(path for path in sorted(ROOT.glob("csrc/*.cpp")) if path.name != "module.cpp"),
    ROOT / "tests/link/transport_driver.cpp",
]
PLANTED_FAULTS = {
    "address,undefined": ("planted_overflow", "heap-buffer-overflow"),
    "thread": ("planted_race", "data race"),
}


def loaded_libraries(*prefixes):
    """pyzmq's own module needs an interpreter, so the driver opens the library behind it."""
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return [path for path in mapped if path.name.startswith(prefixes)]


class Driver:
    def __init__(self, sanitizer, folder):
        self.sanitizer = sanitizer
        self._program = folder / "driver"
        # One translation unit, since compiling the standard headers is most of the cost.
        unit = folder / "unit.cpp"
        unit.write_text("".join(f'#include "{source}"\n' for source in SOURCES))
        flags = ["-std=c++17", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, unit, "-ldl", "-o", self._program], check=True)
        # The sanitizer cannot see libzmq's lock-free queues, so its and its cipher's libc calls seem to race.
        suppressions = folder / "suppressions"
        uninstrumented = loaded_libraries("libzmq", "libsodium")
        suppressions.write_text("".join(f"called_from_lib:{path.name}\n" for path in uninstrumented))
        self._environment = {**os.environ, "TSAN_OPTIONS": f"halt_on_error=1 suppressions={suppressions}"}
        self._environment.pop("LD_PRELOAD", None)
        for role in ("TARGET", "DRAFTER"):
            for kind, key in zip(("PUBLIC", "SECRET"), zmq.curve_keypair(), strict=True):
                self._environment[f"{role}_{kind}"] = z85.decode(key).hex()
        # Older sanitizer runtimes cannot start under the wide address randomisation of newer kernels.
        fixed_addresses = ["setarch", os.uname().machine, "-R"]
        can_fix = shutil.which("setarch") and subprocess.run([*fixed_addresses, "true"]).returncode == 0
        self._launcher = fixed_addresses if can_fix else []

    def run(self, scenario, scheme):
        with Rig() as rig:
            command = [
                *self._launcher,
                self._program,
                *loaded_libraries("libzmq"),
                scenario,
                rig.endpoint(scheme),
            ]
            return subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module", params=PLANTED_FAULTS)
def driver(request, tmp_path_factory):
    return Driver(request.param, tmp_path_factory.mktemp("sanitizer"))


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("scenario", ["traffic", "restarts", "churn", "bad_frames", "curve", "stranger"])
def test_core_is_clean(driver, scenario, scheme):
    result = driver.run(scenario, scheme)
    assert result.returncode == 0, result.stderr


def test_a_planted_fault_is_caught(driver):
    scenario, report = PLANTED_FAULTS[driver.sanitizer]
    result = driver.run(scenario, "ipc")
    assert result.returncode != 0
    assert report in result.stderr and "Mailbox::post" in result.stderr
