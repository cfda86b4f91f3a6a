"""The flags, configuration files, Python arguments and metric names of release 3d0a501."""

import shlex

import pytest

from tests.released import RECORDED, recorded, surface

RELEASED = recorded("surface")


@pytest.fixture(autouse=True)
def _beside_the_recorded_files(monkeypatch):
    monkeypatch.chdir(RECORDED)


def same_fields(today, released):
    return {name: today.get(name, "gone") for name in released}


@pytest.mark.parametrize("line", RELEASED["command_lines"])
def test_a_command_line_gives_the_same_settings(line):
    released = RELEASED["command_lines"][line]
    assert same_fields(surface.settings_from_words(shlex.split(line)), released) == released


def test_those_command_lines_use_every_flag_and_file():
    words = {word for line in RELEASED["command_lines"] for word in line.split()}
    assert words >= {*RELEASED["server_flags"], *(f"configs/{p.name}" for p in RECORDED.glob("configs/*"))}
    assert set(surface.server_flags()) >= set(RELEASED["server_flags"])


@pytest.mark.parametrize(("arguments", "released"), RELEASED["python_calls"])
def test_a_call_of_server_args_gives_the_same_settings(arguments, released):
    assert same_fields(surface.settings_from_python(arguments), released) == released


def test_server_args_keeps_its_parameters():
    released = RELEASED["python_parameters"]
    assert same_fields(surface.python_parameters(), released) == released


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_sub_command_keeps_its_flags_and_choices(name):
    assert not set(RELEASED["commands"][name]) - set(surface.command_flags(name))


def test_every_metric_keeps_its_name_kind_and_labels():
    assert not set(RELEASED["metrics"]) - set(surface.metrics())
