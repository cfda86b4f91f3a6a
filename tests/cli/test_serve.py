import argparse
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from spectre.bench.endpoint import Endpoint
from spectre.bench.options import describe
from spectre.bench.systems import Setup
from spectre.cli import attach_flag_values, main, serve
from spectre.launch import machine, passthrough
from spectre.launch.servers import LaunchError
from tests.doubles.mock_launches import MockLaunches, is_running, wait_until

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def launches(tmp_path, monkeypatch):
    launches = MockLaunches(tmp_path, monkeypatch)
    launches.flags += ["--spectre-zmq-port", str(launches.port + 9), "--skip-memory-check"]
    return launches


@pytest.fixture
def start_serve(launches):
    processes = []

    def start(*flags):
        command = [sys.executable, "-m", "spectre", "serve", *launches.flags, *flags]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=30)


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"it ended without printing {text!r}"


@pytest.fixture
def plan(monkeypatch):
    def plan(*flags, gpus=0, visible=None, memory_gb=64):
        monkeypatch.setattr(machine, "gpu_names", lambda: ["H200"] * gpus)
        monkeypatch.setattr(machine, "sign_of_gpu", lambda: None)
        monkeypatch.setattr(machine, "usable_cores", lambda: tuple(range(8)))
        monkeypatch.setattr(machine, "available_memory_bytes", lambda: memory_gb * 1e9)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        parser = argparse.ArgumentParser(allow_abbrev=False)
        serve.add_arguments(parser)
        args, args.passthrough = parser.parse_known_args(attach_flag_values(flags))
        return serve.plan(args)

    return plan


def test_flags_reach_the_server_they_belong_to(plan):
    flags = "--spectre-mode serial --spectre-no-draft-priority --spectre-max-batch-size=7"
    flags += " --spectre-take-turns --draft-args --enable-metrics"
    target, drafter = (" ".join(spec.command) for spec in plan(*flags.split()))
    for flag, expected in {
        "--spectre-mode serial": (True, False),
        "--spectre-no-draft-priority": (False, True),
        "--spectre-take-turns": (False, True),
        "--enable-metrics": (False, True),
        "--spectre-max-batch-size 7": (True, True),
        "--disable-overlap-schedule": (True, True),
    }.items():
        assert (flag in target, flag in drafter) == expected, flag


def test_with_no_drafters_the_target_has_the_machine_to_itself(plan, tmp_path):
    (config := tmp_path / "target.yaml").write_text("spectre-drafters: [None]\n")
    (target,) = plan("--config", str(config))
    assert target.placement.cores == tuple(range(8))
    (target,) = plan("--spectre-drafters", "none", gpus=1)
    assert target.placement.gpus == ("0",) and "--mem-fraction-static" not in target.command
    with pytest.raises(LaunchError, match="starts no drafter"):
        plan("--spectre-drafters", "none", "--draft", "small")


def test_a_mistyped_flag_starts_nothing(tmp_path, capsys):
    (config := tmp_path / "target.yaml").write_text("spectre-mdoe: auto\n")
    for flags in (["--spectre-mdoe=auto"], ["--config", str(config)], ["--draft-args", "--spectre-mdoe a"]):
        assert main(["serve", *flags]) == 1
        assert capsys.readouterr().err == (
            "spectre serve: there is no flag --spectre-mdoe; did you mean --spectre-mode?\n"
        )


def test_each_rank_of_either_server_gets_a_gpu_and_each_replica_a_port(plan):
    flags = "--tp", "2", "--dp", "2", "--enable-dp-attention", "--draft-args", "--dp 2"
    target, drafter = plan(*flags, gpus=5)
    assert (target.placement.gpus, drafter.placement.gpus) == (("0", "1"), ("2", "3"))
    assert drafter.other_ports == (30009, 30010)
    with pytest.raises(ValueError, match="need 4 GPUs"):
        plan(*flags, gpus=3)


def test_repeated_flags_and_switches_arrive_whole(plan):
    flags = "--spectre-drafters a:1,b:2 --spectre-draft-priority=false --spectre-drafters c:3 d:4"
    flags += " --draft-args --enable-metrics --draft-args --log-requests"
    target, drafter = (" ".join(spec.command) for spec in plan(*flags.split()))
    assert target.endswith("--spectre-drafters a:1,b:2 --spectre-drafters c:3 d:4")
    assert drafter.endswith("--spectre-draft-priority false --enable-metrics --log-requests")


def test_the_drafters_settings_reach_it_from_the_file_unless_it_has_its_own(plan, tmp_path):
    config = tmp_path / "pair.yaml"
    config.write_text("spectre-draft-priority: false\nspectre-kv-share: 0.2\nspectre-mode: serial\n")
    for own, expected in {
        "--spectre-kv-share 0.3": "--spectre-kv-share 0.3 --spectre-draft-priority False",
        "--spectre-no-draft-priority": "--spectre-no-draft-priority --spectre-kv-share 0.2",
    }.items():
        _, drafter = plan("--config", str(config), "--draft-args", own)
        assert " ".join(drafter.command).endswith(f"30009 {expected}")


def test_a_value_that_starts_with_a_dash_is_still_read_routed_and_hidden():
    words = ("--api-key=-k", "--spectre-kv-share=-1")
    assert passthrough.route(words) == (["--api-key=-k"], ["--spectre-kv-share", "-1"])
    assert passthrough.value_of(words, "--api-key") == "-k"
    setup = Setup("large", "small", (), (0, 1), 1, target_flags=words)
    assert describe(setup)["target_args"] == "--api-key=hidden --spectre-kv-share=-1"


def test_gpus_follow_the_visible_list_and_tp(plan):
    target, drafter = plan("--tp", "2", gpus=8, visible="5,3,6,0")
    assert target.placement.environment() == {"CUDA_VISIBLE_DEVICES": "5,3"}
    assert drafter.placement.environment() == {"CUDA_VISIBLE_DEVICES": "6"}
    assert not {"--disable-overlap-schedule", "--mem-fraction-static"} & set(target.command)
    assert plan(gpus=8, visible="-1")[0].placement.cores == (0, 1, 2, 3, 4, 5)
    with pytest.raises(ValueError, match="needs 4 GPUs"):
        plan("--tp-size", "4", gpus=2)


def test_one_gpu_is_shared_by_memory_fractions(plan):
    for spec in plan(gpus=1):
        assert spec.placement.gpus == ("0",)
        assert "--mem-fraction-static" in spec.command


def test_short_memory_names_a_pair_that_fits(plan):
    with pytest.raises(LaunchError, match="SmolLM2-360M"):
        plan(memory_gb=10)
    plan("--target", serve.SMALLER_TARGET, memory_gb=10)


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*-target.yaml")), ids=lambda path: path.stem)
def test_config_pairs_choose_models_and_devices(plan, config):
    draft_config = str(config).replace("-target.yaml", "-draft.yaml")
    target, drafter = plan(f"--config={config}", "--draft-args", f"--config '{draft_config}'", gpus=9)
    for spec, path in ((target, config), (drafter, Path(draft_config))):
        assert f"model-path: {passthrough.value_of(spec.command[3:], '--model-path')}\n" in path.read_text()
    assert len(target.placement.gpus) == (8 if "235b" in config.name else 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_serves_on_separate_cores_until_told_to_stop(launches, start_serve, stop):
    process = start_serve()
    read_until(process, f"curl http://127.0.0.1:{launches.port}/v1/chat/completions")
    one, other = launches.events("start")
    assert len(machine.usable_cores()) == 1 or not set(one["cores"]) & set(other["cores"])
    assert one["threads"] == str(len(one["cores"]))
    process.send_signal(stop)
    assert process.wait(20) == 0
    launches.assert_all_stopped()


def test_the_target_outlives_its_drafter_but_not_the_reverse(launches, start_serve):
    process = start_serve()
    read_until(process, "Ready")
    drafter, drafter_child = launches.pids("draft")
    psutil.Process(drafter).kill()
    read_until(process, "keeps serving")
    wait_until(lambda: not is_running(drafter_child))
    assert Endpoint(f"http://127.0.0.1:{launches.port}").spectre_states()[0]["role"] == "target"
    psutil.Process(launches.pids("target")[0]).kill()
    read_until(process, "the target stopped")
    assert process.wait(20) == 1
    launches.assert_all_stopped()


def test_ctrl_c_during_start_up_leaves_nothing_behind(launches, start_serve):
    process = start_serve("--target", "slow")
    wait_until(lambda: len(launches.events("start")) == 2)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    launches.assert_all_stopped()


def test_a_failed_start_names_its_cause_and_stops_the_other(launches, capsys):
    assert main(["serve", *launches.flags, "--target", "slow", "--draft", "broken"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the drafter failed to start: ValueError: no such model" in line
    launches.assert_all_stopped()


@pytest.mark.parametrize("offset", [0, 1, 9])
def test_a_port_in_use_is_found_before_anything_starts(launches, capsys, offset):
    with socket.create_server(("127.0.0.1", launches.port + offset)):
        assert main(["serve", *launches.flags]) == 1
    assert f"port {launches.port + offset}" in capsys.readouterr().err
    assert not launches.events("start")
