"""The flags, configuration files, Python arguments, status keys and metric names of each release."""

import shlex

import pytest

from tests.released import RELEASES, recorded, surface

SURFACES = {release: recorded(release, "surface") for release in RELEASES}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return request.param


def each(part):
    cases = [(release, case) for release, released in SURFACES.items() for case in released[part]]
    return pytest.mark.parametrize(("release", "case"), cases, indirect=["release"])


def same_fields(today, released):
    return {name: today.get(name, "gone") for name in released}


@each("command_lines")
def test_a_command_line_gives_the_same_settings(release, case):
    released = SURFACES[release]["command_lines"][case]
    assert same_fields(surface.settings_from_words(shlex.split(case)), released) == released


def test_those_command_lines_use_every_flag_and_file(release):
    released = SURFACES[release]
    words = {word for line in released["command_lines"] for word in line.split()}
    assert words >= {*released["server_flags"], *(f"configs/{p.name}" for p in release.glob("configs/*"))}
    assert set(surface.server_flags()) >= set(released["server_flags"])


@each("python_calls")
def test_a_call_of_server_args_gives_the_same_settings(release, case):
    arguments, released = case
    assert same_fields(surface.settings_from_python(arguments), released) == released


def test_server_args_keeps_its_parameters(release):
    released = SURFACES[release]["python_parameters"]
    assert same_fields(surface.python_parameters(), released) == released


@each("commands")
def test_a_sub_command_keeps_its_flags_and_choices(release, case):
    assert not set(SURFACES[release]["commands"][case]) - set(surface.command_flags(case))


def test_every_metric_keeps_its_name_kind_and_labels(release):
    assert not set(SURFACES[release]["metrics"]) - set(surface.metrics())


@pytest.mark.parametrize("part", ["alerts", "status_keys"])
def test_the_last_releases_alerts_and_status_keys_keep_their_names(part):
    assert not set(SURFACES[RELEASES[-1]][part]) - set(getattr(surface, part)())
