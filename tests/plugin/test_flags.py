"""Flags and refusals, through SGLang's own parser."""

import argparse
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import spectre
from rigs.servers import OVERLAP, free_port
from spectre.host.features import REFUSALS
from spectre.host.release import VERSION
from spectre.link import keys
from tests.doubles.replicas import free_ports

ROOT = Path(__file__).parents[2]
TARGET, DRAFT = "--speculative-algorithm SPECTRE", "--spectre-role draft"
OF_ONE_VERSION = {
    "0.5.23": [
        (f"{DRAFT} --tp-size 2 --dp-size 2 --enable-dp-attention", "DP attention"),
        (f"{DRAFT} --enable-pdmux", "PD multiplexing"),
    ],
    "1.0.1": [
        (f"{TARGET} --cuda-graph-persistence save", "--cuda-graph-persistence"),
        (f"{DRAFT} --checkpoint-prepare-on-startup", "--checkpoint-prepare-on-startup"),
        (f"{TARGET} --inkling2-loop-share-cache", "--inkling2-loop-share-cache"),
        (f"{DRAFT} --training-free-loop '{{}}'", "--training-free-loop"),
    ],
}


def parse(words):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    return prepare_server_args(words)


@pytest.fixture
def launch(models):
    def resolve(flags):
        ports = ["--port", str(free_port())]
        ports += ["--spectre-zmq-port", str(free_port())] if TARGET in flags or DRAFT in flags else []
        args = parse(["--model-path", str(models.target), *ports, *shlex.split(flags)])
        args.resolve_once()
        return args

    return resolve


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{TARGET} --spectre-mode quick", "--spectre-mode must be one of"),
        ("--spectre-role boss", "target or draft"),
        ("--spectre-mode auto", "needs --speculative-algorithm SPECTRE"),
        (f"{TARGET} --spectre-context-keep 1.5", "--spectre-context-keep"),
        (f"{TARGET} --spectre-max-batch-size many", "a whole number"),
        (f"{TARGET} --spectre-drafters nowhere", "HOST:PORT"),
        (f"{TARGET} --spectre-zmq-port 70000", "--spectre-zmq-port"),
        (f"{TARGET} --spectre-keys /no/such/folder", "keygen"),
        (f"{TARGET} --pp-size 2", "pipeline parallelism"),
        (f"{TARGET} --elastic-ep-backend mooncake", "elastic expert parallelism"),
        *OF_ONE_VERSION[VERSION],
        (f"{TARGET} --speculative-eagle-topk 2", "topk"),
        (f"{TARGET} --speculative-num-draft-tokens 1", "from 2 to 16"),
        (f"{TARGET} --enable-mixed-chunk", "--enable-mixed-chunk"),
        (f"{TARGET} --enable-linear-replayssm-spec", "support --enable-linear-replayssm-spec;"),
        (f"{TARGET} --enable-linear-replayssm", "support --enable-linear-replayssm;"),
        (f"{TARGET} --enable-nvidia-megakernel", "megakernel"),
        (f"{TARGET} --enable-two-batch-overlap", "--enable-two-batch-overlap"),
        (f"{TARGET} --disaggregation-mode prefill", "to the decode server only"),
        (f"{DRAFT} --disaggregation-mode decode", "disaggregation"),
        (f"{TARGET} --attention-backend torch_native", "cannot verify"),
        (f"{TARGET} --is-embedding", "does not generate text"),
        (f"{DRAFT} --tp-size 2 --attn-dp-size 2", "DP attention"),
        (f"{DRAFT} --tp-size 2 --moe-a2a-backend deepep", "--moe-a2a-backend"),
        (f"{DRAFT} --tp-size 2 --moe-dense-tp-size 1", "--moe-dense-tp-size"),
        (f"{DRAFT} --dp-size 65", "64 replicas"),
        (f"{DRAFT} --dp-size 2 --spectre-zmq-port 65535", "2 ports in a row"),
        (f"{DRAFT} --speculative-algorithm NGRAM", "NGRAM"),
        (f"{DRAFT} --spectre-max-draft-priority-steps -1", "--spectre-max-draft-priority-steps"),
        (f"{DRAFT} --spectre-draft-priority --spectre-no-draft-priority", "contradicts"),
        (f"{DRAFT} --spectre-zmq-addr 0.0.0.0", "spectre keygen"),
        (f"{TARGET} --spectre-zmq-addr drafter.test", "spectre keygen"),
        (f"{TARGET} --spectre-drafters localhost:1 drafter.test:2", "reaching drafter.test"),
    ],
)
def test_a_wrong_setting_stops_with_one_line(launch, flags, cause):
    with pytest.raises(SystemExit) as stop:
        launch(flags)
    assert cause in stop.value.code and "\n" not in stop.value.code


@pytest.mark.parametrize("name", [name for name, _ in REFUSALS if name.isupper()])
def test_a_refused_environment_variable_is_named(launch, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(SystemExit, match=f"does not support {name};"):
        launch(TARGET)


@pytest.mark.parametrize("role", ["", TARGET, DRAFT])
def test_a_cpu_needs_no_flag_to_do_without_overlap(launch, monkeypatch, role):
    from sglang.srt.arg_groups.overrides import resolving_view

    monkeypatch.delenv(*OVERLAP, raising=False)
    assert resolving_view(launch(role)).disable_overlap_schedule


def test_what_the_flags_imply(launch, monkeypatch):
    from sglang.srt.arg_groups.overrides import resolving_view

    monkeypatch.setenv(*OVERLAP, "1")
    for flags, width in ((TARGET, 8), (f"{TARGET} --spectre-mode hybrid", 4), ("--spectre-role target", 8)):
        view = resolving_view(launch(flags))
        assert (view.speculative_algorithm, view.speculative_num_draft_tokens) == ("SPECTRE", width)
        assert not view.disable_overlap_schedule
    drafter = launch(
        f"{DRAFT} {TARGET} --spectre-no-draft-priority --spectre-zmq-addr 0.0.0.0 --spectre-insecure"
    )
    assert resolving_view(drafter).speculative_algorithm is None
    assert not drafter._spectre.draft_priority
    assert not hasattr(launch(""), "_spectre")


@pytest.mark.parametrize("flag", ["--port", "--spectre-zmq-port"])
def test_a_port_in_use(launch, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=f"in use.*{flag}"):
        launch(f"{DRAFT} {flag} {taken.getsockname()[1]}")


def test_each_replica_needs_a_link_port_of_its_own(launch):
    first = free_ports(3)
    flags = f"{DRAFT} --dp-size 3 --spectre-zmq-port {first}"
    with (
        socket.create_server(("127.0.0.1", first + 2)),
        pytest.raises(SystemExit, match=f"{first + 2} is in use"),
    ):
        launch(flags)
    with pytest.raises(SystemExit, match=f"among the replicas' link ports, {first} to {first + 2}"):
        launch(f"{flags} --port {first + 1}")
    assert launch(flags).dp_size == 3


def test_a_hook_that_did_not_take_names_the_supported_version(launch, monkeypatch):
    from sglang.srt.managers.scheduler import Scheduler

    launch("")
    monkeypatch.delattr(Scheduler, "maybe_sleep_on_idle")
    with pytest.raises(SystemExit, match=f"maybe_sleep_on_idle.*sglang=={VERSION}"):
        launch(DRAFT)


@pytest.mark.parametrize("role", [TARGET, DRAFT])
def test_another_version_of_sglang_is_refused(launch, monkeypatch, role):
    monkeypatch.setattr("spectre.host.release.VERSION", "1.0.2")
    with pytest.raises(SystemExit) as stop:
        launch(role)
    assert (
        stop.value.code == "SPECTRE: sglang 1.0.2 is not supported; install sglang==0.5.23 or sglang==1.0.1"
    )
    assert not hasattr(parse(["--model-path", "any"]), "_spectre")


def test_the_real_command_ends_with_that_line(models):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", models.target]
    done = subprocess.run([*command, *TARGET.split(), "--pp-size", "2"], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("SPECTRE: the target role does not support pipeline")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*-[dt]*t.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_parse(path):
    ports = ["--port", str(free_port()), "--spectre-zmq-port", str(free_port())]
    settings = parse(["--config", str(path), *ports])._spectre
    assert settings.role == path.stem.rpartition("-")[2]
    assert settings.mode == yaml.safe_load(path.read_text()).get("spectre-mode", "auto")


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_the_kubernetes_arguments_parse(side, tmp_path):
    keys.generate(tmp_path)
    deployment = next(yaml.safe_load_all((ROOT / f"configs/kubernetes/{side}.yaml").read_text()))
    words = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    ports = ["--port", str(free_port()), "--spectre-zmq-port", str(free_port())]
    settings = parse([*(word.replace("/keys", str(tmp_path / side)) for word in words), *ports])._spectre
    assert side.startswith(settings.role) and settings.keys


def test_the_python_helper_raises_instead_of_exiting(models):
    with pytest.raises(spectre.SettingsError, match="--spectre-mode"):
        spectre.server_args("target", mode="quick", model_path=str(models.target))


def test_every_flag_is_documented():
    from spectre.plugin.flags import _FLAGS
    from spectre.settings import flag_of

    manual = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in _FLAGS if f"`{flag_of(name)}" not in manual] == []


@pytest.fixture
def settings(tmp_path):
    """Ours, from a command line and the lines of a --config file."""

    def read(flags, config=""):
        path = tmp_path / "server.yaml"
        path.write_text(f"model-path: any\nport: {free_port()}\nspectre-zmq-port: {free_port()}\n{config}\n")
        return parse(["--config", str(path), *shlex.split(flags)])._spectre

    return read


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--spectre-drafters a:1 [::1]:2", ""),
        ("--spectre-drafters a:1,[::1]:2", ""),
        ("--spectre-drafters=a:1,[::1]:2,", ""),
        ("--spectre-drafters a:1, [::1]:2", ""),
        ("--spectre-drafters ' a:1 [::1]:2 '", ""),
        ("--spectre-drafters a:1 --spectre-drafters [::1]:2 a:1", ""),
        ("", "spectre-drafters: [a:1, '[::1]:2']"),
        ("", "spectre-drafters: a:1, [::1]:2"),
        ("", "spectre-drafters: |\n  a:1\n  [::1]:2"),
    ],
)
def test_every_drafter_counts_however_it_is_listed(settings, flags, config):
    read = settings(f"{TARGET} --spectre-insecure {flags}", config)
    assert read.drafter_addresses == [("a", 1), ("::1", 2)]


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--spectre-drafters none", "spectre-drafters: [a:1]"),
        ("--spectre-drafters=None", "spectre-drafters:"),
        ("--spectre-drafters NONE none", "spectre-zmq-addr: drafter.test"),
        ("", "spectre-drafters: none"),
        ("", "spectre-drafters: None"),
        ("", "spectre-drafters: [none]"),
    ],
)
def test_a_target_may_have_no_drafters(settings, flags, config):
    assert settings(f"{TARGET} {flags}", config).drafter_addresses == []


@pytest.mark.parametrize(
    ("given", "culprit"),
    [({}, None), ({"mode": "hybrid"}, "--spectre-mode hybrid"), ({"no_lookup": True}, "--spectre-no-lookup")],
)
def test_no_drafters_and_no_lookup_is_worth_a_warning(caplog, given, culprit):
    args = spectre.server_args("target", drafters="None", model_path="any", **given)
    assert args._spectre.drafter_addresses == []
    assert f"which {culprit} switches off" in caplog.text if culprit else "draft nothing" not in caplog.text


@pytest.mark.parametrize("drafters", ["a:1, b:2", ["a:1,b:2"], ("a:1", " b:2", "a:1")])
def test_python_lists_drafters_in_the_same_ways(drafters):
    args = spectre.server_args("target", drafters=drafters, insecure=True, model_path="any")
    assert args._spectre.drafter_addresses == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("flags", "config", "priority", "insecure"),
    [
        ("", "spectre-draft-priority: false", False, False),
        ("", "spectre-draft-priority: 'No'\nspectre-insecure: 'false'", False, False),
        ("", "spectre-draft-priority: 0\nspectre-insecure: 1", False, True),
        ("", "spectre-draft-priority: true\nspectre-insecure: true", True, True),
        ("", "spectre-no-draft-priority: true\nspectre-insecure: false", False, False),
        ("", "spectre-no-draft-priority: false", True, False),
        ("--spectre-no-draft-priority", "spectre-draft-priority: false", False, False),
        ("--spectre-draft-priority --spectre-insecure", "spectre-draft-priority: false", True, True),
        ("--spectre-draft-priority=false --spectre-insecure=false", "spectre-insecure: true", False, False),
    ],
)
def test_a_switch_can_be_set_either_way(settings, flags, config, priority, insecure):
    read = settings(f"{DRAFT} {flags}", config)
    assert (read.draft_priority, read.insecure) == (priority, insecure)


@pytest.mark.parametrize(
    ("flags", "config", "is_off"),
    [
        ("", "spectre-mode: auto", False),
        ("--spectre-no-lookup", "spectre-mode: auto", True),
        ("", "spectre-no-lookup: true", True),
        ("--spectre-no-lookup false", "spectre-no-lookup: true", False),
    ],
)
def test_lookup_can_be_turned_off(settings, flags, config, is_off):
    assert settings(f"{TARGET} {flags}", config).no_lookup is is_off


def test_a_drafter_takes_turns_only_when_told_to(settings):
    assert not settings(DRAFT).take_turns
    assert settings(f"{DRAFT} --spectre-take-turns").take_turns
    assert settings(DRAFT, "spectre-take-turns: true").take_turns
    assert spectre.server_args("draft", take_turns=True, model_path="any")._spectre.take_turns


def test_python_can_turn_lookup_off():
    assert spectre.server_args("target", no_lookup=True, model_path="any")._spectre.no_lookup


def test_a_switch_that_is_off_needs_no_role():
    assert not hasattr(parse(["--model-path", "any", "--spectre-insecure", "false"]), "_spectre")


def test_words_may_have_any_case_and_keys_may_start_at_home(settings, tmp_path, monkeypatch):
    keys.generate(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    read = settings("", "spectre-role: Target\nspectre-mode: 'HYBRID '\nspectre-keys: ~/target")
    assert (read.role, read.mode, read.keys) == ("target", "hybrid", str(tmp_path / "target"))


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--spectre-keys ''", "", "--spectre-keys is empty"),
        ("--spectre-keys ' '", "", "--spectre-keys is empty"),
        ("--spectre-keys=", "", "--spectre-keys is empty"),
        ("", "spectre-keys: ''", "--spectre-keys is empty"),
        ("", "spectre-keys:", "--spectre-keys is empty"),
        ("", "spectre-zmq-addr:", "--spectre-zmq-addr is empty"),
        ("", "spectre-insecure:", "--spectre-insecure is empty"),
        ("", "spectre-drafters:", "--spectre-drafters is empty"),
        ("--spectre-drafters a:1 none", "", "none or addresses, not both"),
        ("--spectre-drafters ,", "", "--spectre-drafters is empty"),
        ("--spectre-drafters 'a:1;b:2'", "", "HOST:PORT"),
        ("--spectre-drafters a:1b:2", "", "HOST:PORT"),
        ("--spectre-zmq-addr a,b", "", "--spectre-zmq-addr must be"),
        ("", "spectre-insecure: maybe", "--spectre-insecure must be true or false"),
    ],
)
def test_an_empty_or_unclear_value_is_refused(settings, flags, config, cause):
    with pytest.raises(SystemExit, match=cause):
        settings(f"{TARGET} {flags}", config)


@pytest.mark.parametrize(
    ("flags", "config", "typed", "nearest"),
    [
        ("--spectre-mdoe auto", "", "--spectre-mdoe", "--spectre-mode"),
        ("--specter-insecure", "", "--specter-insecure", "--spectre-insecure"),
        ("--spectre-key-dir=secret", "", "--spectre-key-dir", "--spectre-keys"),
        ("--spectre-draft a:1", "", "--spectre-draft", "--spectre-drafters"),
        ("", "spectre_no_lookup: true", "--spectre_no_lookup", "--spectre-no-lookup"),
        ("", "spectre-kv-shares: 0.3", "--spectre-kv-shares", "--spectre-kv-share"),
    ],
)
def test_a_mistyped_flag_gets_one_line_with_the_nearest(settings, capsys, flags, config, typed, nearest):
    with pytest.raises(SystemExit) as stop:
        settings(f"{TARGET} {flags}", config)
    assert stop.value.code == f"SPECTRE: there is no flag {typed}; did you mean {nearest}?"
    assert "usage" not in capsys.readouterr().err


def test_only_mistakes_in_our_flags_lose_the_usage_text(settings, capsys):
    with pytest.raises(SystemExit, match="--spectre-mode: expected one argument"):
        settings(f"{TARGET} --spectre-mode")
    with pytest.raises(SystemExit, match=r"^2$"):
        settings("--speculative-algoritm SPECTRE")
    assert capsys.readouterr().err.count("usage: ") == 1


def test_every_flag_passes_for_well_spelled():
    from spectre.plugin.flags import _FLAGS
    from spectre.settings import check_spelling, flag_of

    for name in _FLAGS:
        check_spelling(flag_of(name))
        with pytest.raises(spectre.SettingsError, match=f"did you mean {flag_of(name)}"):
            check_spelling(flag_of(name) + "x")


def test_python_refuses_empty_keys():
    with pytest.raises(spectre.SettingsError, match="--spectre-keys is empty"):
        spectre.server_args("target", keys="", model_path="any")


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("--spectre-drafters=c:3", "--port 1 --spectre-draft-priority true"),
        ("--spectre-no-draft-priority", "--spectre-drafters a:1 b:2 --port 1"),
        ("--port 2", "--spectre-drafters a:1 b:2 --port 1 --spectre-draft-priority true"),
    ],
)
def test_the_command_line_replaces_what_the_file_says(tmp_path, typed, kept):
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    from spectre.plugin.flags import prefer_command_line

    path = tmp_path / "server.yaml"
    path.write_text("spectre-drafters: [a:1, b:2]\nport: 1\nspectre-draft-priority: true\n")
    merger, words = ConfigArgumentMerger(argparse.ArgumentParser()), [*typed.split(), "--config", str(path)]
    merged = prefer_command_line(merger.merge_config_with_args(words), merger, words)
    assert merged == f"{kept} {typed}".split()
