import json
import os
import signal
import subprocess
import sys

import pytest

from spectre.bench.compare import group_by_case
from spectre.bench.meter import Meter
from spectre.bench.prompt_limit import prompt_limit
from spectre.bench.systems import Setup, System
from spectre.cli import main
from spectre.settings import MODES
from tests.doubles.mock_launches import MockLaunches, wait_until
from tests.doubles.mock_server import MockServer


@pytest.fixture
def launches(tmp_path, monkeypatch):
    launches = MockLaunches(tmp_path, monkeypatch)
    launches.flags += ["--target", str(tmp_path), "--draft", "small"]
    return launches


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.json"


def bench(output, *flags):
    return ["bench", "--num-prompts", "2", "--max-tokens", "7", "--output", str(output), *flags]


def saved(output):
    return json.loads(output.read_text())["cells"]


def test_a_running_server_is_compared_but_never_changed(output, monkeypatch, capsys):
    with MockServer(role="target", api_key="secret") as target, MockServer(word="other") as plain:
        flags = ["--base-url", f"{target.url}/v1/", "--baseline-url", plain.url, "--price", "1", "2"]
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        assert main(bench(output, *flags)) == 1
        assert "OPENAI_API_KEY" in capsys.readouterr().err
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        assert main(bench(output, *flags)) == 0
    assert {path for path, _ in target.requests} == {"/v1/chat/completions"}
    assert [(c["system"], c["metrics"]["devices"]) for c in saved(output)] == [("plain", 2), ("server", 3)]
    assert saved(output)[1]["metrics"]["accepted_length"] == 3
    assert "0/2" in capsys.readouterr().out
    assert "secret" not in output.read_text()
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_modes_share_one_pair_and_interleave_and_resume(launches, output):
    flags = [*launches.flags, "--repeats", "2", "--systems", "plain", "parallel:4", "ordinary:6"]
    assert main(bench(output, *flags)) == 0
    launches.assert_all_stopped()
    assert [cell["system"] for cell in saved(output)] == ["plain", "parallel:4", "ordinary:6"] * 2
    assert [cell["metrics"].get("accepted_length") for cell in saved(output)] == [None, 2, 3] * 2
    assert len(launches.events("start")) == 3
    retunes = [event["settings"] for event in launches.events("retune") if event["role"] == "target"]
    # The warm-ups, then four trials each in alternating order, with no retuning between two of one mode.
    a, b = ("parallel", 4), ("ordinary", 6)
    assert [(MODES[s["spectre_mode"]], s["spectre_width"]) for s in retunes] == [a, b, a, b, a, b, a]

    llama = ["--llama-server", str(launches.llama_server), "--llama-target", "large.gguf"]
    assert main(bench(output, *flags, "llama", *llama, "--resume")) == 0
    assert [cell["system"] for cell in saved(output)[6:]] == ["plain", "llama"] * 2
    assert len(launches.events("start")) == 5
    assert main(bench(output, *flags, "--resume", "--draft", "another")) == 1
    assert len(saved(output)) == 10


def test_auto_keeps_what_it_learns_and_every_system_meets_a_live_baseline(launches, output, capsys):
    systems = ["plain", "auto", "hybrid", "plain-twin"]
    assert main(bench(output, *launches.flags, "--repeats", "3", "--systems", *systems)) == 0
    retunes = [event["settings"] for event in launches.events("retune") if event["role"] == "target"]
    assert [MODES[settings["spectre_mode"]] for settings in retunes] == ["auto", "hybrid"]
    assert len(launches.events("start")) == 4
    ((plain, *rows),) = group_by_case(saved(output))
    assert [(row.ratio_to(plain).trials, row.matching_outputs()) for row in rows] == [(6, (6, 6))] * 3
    assert "95% CI" in capsys.readouterr().out


def test_lookup_launches_a_target_and_no_drafter(launches, output, capsys):
    assert main(bench(output, *launches.flags, "--systems", "plain", "lookup", "--draft-qps", "0", "4")) == 0
    starts = {start["role"]: " ".join(start["argv"]) for start in launches.events("start")}
    assert starts.keys() == {None, "target"} and "--spectre-drafters none" in starts["target"]
    assert [(c["system"], c["metrics"]["devices"]) for c in saved(output)] == [("plain", 1), ("lookup", 1)]
    assert capsys.readouterr().out.splitlines()[-1].startswith("Verdict: on the built-in prompts, lookup ")


def test_a_baseline_that_is_not_kept_up_is_reported_as_apart(launches, output, capsys):
    assert main(bench(output, *launches.flags, "--one-at-a-time")) == 0
    assert [(cell["system"], len(cell["trials"])) for cell in saved(output)] == [("plain", 1), ("auto", 1)]
    assert "measured apart)" in capsys.readouterr().out


def test_a_server_that_dies_costs_one_repeat_and_is_warmed_up_again(launches, output, monkeypatch):
    run_trial, warm_up, warmed = Meter.run_trial, Meter.warm_up, []

    def dying(meter, cell, deployment, requests, number, on_reply):
        if (cell.system.kind, number) == ("auto", 1):
            drafter = launches.pids("draft")[0]
            os.kill(drafter, signal.SIGKILL)
            os.waitid(os.P_PID, drafter, os.WEXITED | os.WNOWAIT)
        return run_trial(meter, cell, deployment, requests, number, on_reply)

    def noted(meter, cell, deployment):
        warmed.append(cell.system.kind)
        warm_up(meter, cell, deployment)

    monkeypatch.setattr(Meter, "run_trial", dying)
    monkeypatch.setattr(Meter, "warm_up", noted)
    assert main(bench(output, *launches.flags, "--repeats", "2")) == 1
    assert [(c["system"], c["repeat"]) for c in saved(output)] == [("plain", 0), ("plain", 1), ("auto", 1)]
    assert warmed == ["plain", "auto"] * 2


def test_a_system_that_cannot_start_costs_only_its_own_runs(launches, output, capsys):
    llama = ["--llama-server", str(launches.llama_server), "--llama-target", "broken"]
    assert main(bench(output, *launches.flags, *llama, "--systems", "plain", "llama", "plain-all")) == 1
    assert "no such model" in capsys.readouterr().err
    assert [cell["system"] for cell in saved(output)] == ["plain", "plain-all"]


def test_an_interrupted_sweep_keeps_what_it_finished(launches, output):
    flags = bench(output, *launches.flags, "--systems", "plain", "--repeats", "1000")
    process = subprocess.Popen([sys.executable, "-m", "spectre", *flags], stdout=subprocess.PIPE, text=True)
    try:
        wait_until(output.exists)
    finally:
        process.send_signal(signal.SIGTERM)
    assert "decode tok/s" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert 0 < len(saved(output)) < 1000
    launches.assert_all_stopped()


def test_gpu_systems_get_equal_limits_and_a_restart_for_an_uncaptured_width():
    setup = Setup("large", "small", ("0", "1"), (0,), max_running_requests=128, eagle3_model="head")

    def command(name):
        return " ".join(setup.servers(System.parse(name))[0].command)

    for name in ("plain", "plain-all", "hybrid", "standalone", "eagle3"):
        assert "--max-running-requests 128" in command(name)
    assert command("hybrid") == command("auto") != command("hybrid:6")
    assert "--speculative-num-draft-tokens" not in command("auto"), "it would cap trees"
    assert "--speculative-num-draft-tokens 8" in command("auto:8")
    assert "--dp-size 2" in command("plain-all")
    assert "EAGLE3 --speculative-draft-model-path head" in command("eagle3")


def test_the_prompt_limit_comes_from_the_model_folder(tmp_path):
    assert prompt_limit(str(tmp_path), None) is None
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 512}')
    limit = prompt_limit(str(tmp_path), None)
    assert limit.count_tokens([{"role": "user", "content": "word " * 600}]) > limit.context_tokens == 512
