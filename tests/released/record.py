"""Made the files in 3d0a501/. It runs on that commit's code, with its extension built, and not on today's:

cd RELEASE && PYTHONPATH=. python TODAY/tests/released/record.py FOLDER
"""

import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest
import surface
from spectre.transport import EventKind

from spectre import protocol
from tests.memory_fleet import TOKENIZER, VOCAB, Limits, Wire, World, reference
from tests.mock_launches import MockLaunches
from tests.mock_server import MockServer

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
]
PYTHON_CALLS = [
    {"role": "target", "drafters": "127.0.0.1:1", "mode": "hybrid", "context_keep": 0.5},
    {"role": "target", "drafters": ["localhost:1", "localhost:2"], "keys": "keys/east", "max_batch_size": 8},
    {"role": "draft", "zmq_addr": "0.0.0.0", "zmq_port": 5555, "insecure": True, "kv_share": 0.3},
    {"role": "draft", "draft_priority": False, "max_draft_priority_steps": 3},
]
PROMPT = [(position**2 + 5) % VOCAB for position in range(48)]


def save(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def text(frame):
    return base64.b64encode(frame).decode()


def spectre(*words):
    command = [sys.executable, "-m", "spectre", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def arrivals_at(node):
    frames, post = [], node.post

    def overhear(when, kind, peer, payload=b""):
        frames.append(text(payload))
        post(when, kind, peer, payload)

    node.post = overhear
    return frames


def record_target():
    """What reached a drafter, which on a lossy wire is less than was sent."""
    runs = {mode: (mode, 0.0, 3, 16) for mode in ("serial", "ordinary", "parallel", "hybrid")}
    runs |= {"auto": ("auto", 0.0, 1, 90), "lossy": ("ordinary", 0.2, 2, 40)}
    recorded = {}
    for name, (mode, loss, batch, count) in runs.items():
        world = World(seed=1)
        recorded[name] = arrivals_at(world.add_drafter(quality=0.7))
        target = world.add_target(mode)
        world.wire = Wire(loss=loss)
        target.generate(world.prompts(batch), count)
        world.wire = Wire()
        target.idle(0.1)
    save("target_frames.json", recorded)


def record_drafter():
    """A perfect drafter's answer at each position of one reply, and one frame of each other kind."""
    world = World()
    drafter = world.add_drafter(quality=1.0, limits=Limits(sequences=1, tokens=4096, length=512, step_rows=8))
    listener = type(drafter).__base__(world)
    rounds = iter(range(1, 10**6))

    def say(*messages):
        before = len(drafter.sent)
        for message in messages:
            drafter.post(drafter.now, EventKind.MESSAGE, listener.name, protocol.encode(message))
        while drafter.next_time() < float("inf"):
            drafter.act()
        return list(map(text, drafter.sent[before:]))

    def ask(entry, depth=0, fanout=1):
        return protocol.Ask(next(rounds), [entry], depth, fanout)

    frames = {"prompt": PROMPT}
    (frames["welcome"],) = say(protocol.Hello(TOKENIZER, 0, []))
    frames["prefilling"], frames["ready"] = say(ask((1, 0, PROMPT, [])))
    (frames["refused"],) = say(ask((2, 0, PROMPT * 20, [])))
    (frames["missing"],) = say(ask((3, 5, [1], [])))
    frames["superseded"], _ = say(*(ask((1, len(PROMPT), [], []), 4) for _ in range(2)))
    frames["chains"], frames["branches"] = [], []
    for position, token in enumerate(reference(PROMPT, 60), len(PROMPT)):
        frames["chains"] += say(ask((1, position, [token], []), 16))
        frames["branches"] += say(ask((1, position + 1, [], []), 16, 2))
    drafter.service.leave()
    frames["leaving"] = text(drafter.sent[-1])
    save("drafter_frames.json", frames)


def record_schema():
    messages = msgspec.json.schema(protocol.Decoder(VOCAB)._decoder.type)
    for definition in messages["$defs"].values():
        definition.pop("description", None)
    limits = {"version": protocol.VERSION, "max_frame_bytes": protocol.MAX_FRAME_BYTES}
    Path("schema.json").write_text(json.dumps(limits | {"messages": messages}) + "\n")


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
        "commands": {name: surface.command_flags(name) for name in ("serve", "bench", "status", "keygen")},
        "metrics": surface.metrics(),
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
    record_schema()
    record_target()
    record_drafter()
    spectre("keygen", "keys", "--target", "target", "east")
    Path("keys/README.md").write_text("Throwaway test keys. They are public, so never use them.\n")
    record_surface(release)
    with tempfile.TemporaryDirectory() as scratch:
        record_results(folder / "results", Path(scratch))
