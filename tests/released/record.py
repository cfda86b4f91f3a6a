"""Records a release. It runs on that release's code, with its extensions built, and not on today's:

cd RELEASE && PYTHONPATH=. python TODAY/tests/released/record.py FOLDER
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import surface

from spectre.cli import SUBCOMMANDS
from tests.doubles.mock_launches import MockLaunches
from tests.doubles.mock_server import MockServer

TARGET, DRAFT = "--model-path m --speculative-algorithm SPECTRE", "--model-path m --spectre-role draft"
COMMAND_LINES = [
    TARGET,
    DRAFT,
    "--model-path m --spectre-role target --speculative-num-steps 5",
    *(f"{TARGET} --spectre-mode {mode}" for mode in ("serial", "ordinary", "parallel", "hybrid", "auto")),
    f"{TARGET} --spectre-zmq-addr localhost --spectre-zmq-port 5555 --spectre-max-batch-size 64",
    f"{TARGET} --spectre-drafters 127.0.0.1:1 localhost:2 --spectre-keys keys/east"
    " --spectre-context-keep 0.25",
    f"{TARGET} --spectre-drafters 127.0.0.1:1 127.0.0.1:2 --speculative-num-draft-tokens 6",
    f"{DRAFT} --spectre-zmq-addr 0.0.0.0 --spectre-insecure --spectre-kv-share 0.3",
    f"{DRAFT} --spectre-keys keys --spectre-draft-priority --spectre-max-draft-priority-steps 3",
    f"{DRAFT} --spectre-no-draft-priority --spectre-max-draft-priority-steps 0",
    f"{TARGET} --spectre-no-lookup --spectre-drafters 127.0.0.1:1,127.0.0.1:2 --spectre-mode Hybrid",
    f"{DRAFT} --spectre-take-turns --spectre-draft-priority=false",
]
PYTHON_CALLS = [
    {"role": "target", "drafters": "127.0.0.1:1", "mode": "hybrid", "context_keep": 0.5},
    {"role": "target", "drafters": ["localhost:1", "localhost:2"], "keys": "keys/east", "max_batch_size": 8},
    {"role": "draft", "zmq_addr": "0.0.0.0", "zmq_port": 5555, "insecure": True, "kv_share": 0.3},
    {"role": "draft", "draft_priority": False, "max_draft_priority_steps": 3, "take_turns": True},
    {"role": "target", "no_lookup": True},
]


def save(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def spectre(*words):
    command = [sys.executable, "-m", "spectre", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def record_surface(release):
    Path("configs").mkdir()
    for config in [*release.glob("configs/*-target.yaml"), *release.glob("configs/*-draft.yaml")]:
        shutil.copy(config, "configs")
    lines = COMMAND_LINES + [f"--config {config}" for config in sorted(Path("configs").iterdir())]
    calls = [{"model_path": "m", **call} for call in PYTHON_CALLS]
    described = {
        "server_flags": surface.server_flags(),
        "command_lines": {line: surface.settings_from_words(shlex.split(line)) for line in lines},
        "python_parameters": surface.python_parameters(),
        "python_calls": [[call, surface.settings_from_python(call)] for call in calls],
        "commands": {name: surface.command_flags(name) for name in SUBCOMMANDS},
        "metrics": surface.metrics(),
        "alerts": surface.alerts(),
        "status_keys": surface.status_keys(),
    }
    save("surface.json", described)


def record_results(folder, scratch):
    def bench(name, *flags):
        common = ["--num-prompts", 2, "--max-tokens", 24, "--price", 1, 2, "--output", f"{name}.json"]
        (folder / f"{name}.txt").write_text(spectre("bench", *common, *flags))
        shutil.copy(f"{name}.json", folder)

    folder.mkdir()
    os.chdir(scratch)
    with MockServer(role="target") as target, MockServer() as plain:
        bench("running", "--base-url", target.url, "--baseline-url", plain.url)
    with pytest.MonkeyPatch.context() as monkeypatch:
        Path("large").mkdir()
        flags = [*MockLaunches(scratch, monkeypatch).flags, "--target", "large", "--draft", "small"]
        bench("launched", *flags, "--systems", "plain", "ordinary:6", "auto", "--draft-qps", 0, 50)


if __name__ == "__main__":
    release, folder = Path.cwd(), Path(sys.argv[1]).resolve()
    os.environ["PYTHONPATH"] = str(release)
    folder.mkdir()
    os.chdir(folder)
    spectre("keygen", "keys", "--target", "target", "east")
    Path("keys/README.md").write_text("Throwaway test keys. They are public, so never use them.\n")
    record_surface(release)
    with tempfile.TemporaryDirectory() as scratch:
        record_results(folder / "results", Path(scratch))
