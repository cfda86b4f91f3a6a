"""Describes the public surface of whichever SPECTRE is on the path: the release's, or today's."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import inspect
import io
import re
import socket
from pathlib import Path
from unittest import mock

import prometheus_client

import spectre
from spectre.cli import main

_SGLANG_FIELDS = (
    *("model_path", "port", "tp_size", "max_running_requests", "chunked_prefill_size"),
    *("speculative_algorithm", "speculative_num_draft_tokens", "speculative_num_steps"),
)


def server_flags():
    parser = argparse.ArgumentParser()
    _sglang().ServerArgs.add_cli_args(parser)
    return sorted(flag for flag in parser._option_string_actions if flag.startswith("--spectre-"))


def settings_from_words(words):
    with _every_port_free():
        return _settings(_sglang().prepare_server_args(words))


def settings_from_python(arguments):
    with _every_port_free():
        return _settings(spectre.server_args(**arguments))


def python_parameters():
    return {name: each.kind.name for name, each in inspect.signature(spectre.server_args).parameters.items()}


def command_flags(name):
    """The flags and the choices that a sub-command's help lists."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([name, "--help"])
    flags = set()
    for flag, choices in re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: \{(.*?)\})?", text.getvalue(), re.MULTILINE):
        flags |= {flag, *(f"{flag} {choice}" for choice in choices.split(",") if choice)}
    return sorted(flags)


def metrics():
    """Each series as `kind name labels`, from a status in which every figure is 0."""
    from spectre.plugin.metrics import Metrics

    registry, zeros = prometheus_client.CollectorRegistry(), functools.partial(collections.defaultdict, int)
    status = {name: zeros() for name in ("totals", "link", "live", "limits")} | {
        "rounds": {"plain": 0},
        "without_drafts": {"short": 0},
        "drafters": [zeros(address="a")],
        "targets": [],
        "diagnosis": "helping",
        "self_check": "passed",
        "last_minute": zeros(held_back={}),
    }
    kinds = {
        k: functools.partial(getattr(prometheus_client, k), registry=registry) for k in ("Counter", "Gauge")
    }
    with mock.patch.multiple(prometheus_client, **kinds):
        exporter = Metrics({})
        for role in ("target", "draft"):
            exporter.export(zeros(status, role=role))
    return sorted(
        f"{family.type} {sample.name} {sample.labels['role']}: {' '.join(sorted(sample.labels))}"
        for family in registry.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    )


def alerts():
    rules = Path(spectre.__file__).parent / "cli/monitoring/prometheus-alerts.yaml"
    return re.findall(r"alert: (\w+)", rules.read_text())


def status_keys():
    """Those of a target's core, each with the keys above it."""
    from spectre.target.report import report
    from tests.target.rig import Pair

    def keys(value):
        if isinstance(value, list):
            return keys(value[0])
        entries = value.items() if isinstance(value, dict) else ()
        return [path for key, part in entries for path in (key, *(f"{key}.{rest}" for rest in keys(part)))]

    return keys(report(Pair().coordinator))


def _sglang():
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    return server_args


def _settings(server_args):
    from spectre.plugin.flags import settings_of

    ours = dataclasses.asdict(settings_of(server_args))
    theirs = {name: getattr(server_args, name) for name in _SGLANG_FIELDS}
    return ours | {"drafters": list(ours["drafters"])} | theirs


def _every_port_free():
    """A server tries its ports as it reads its flags, and the recorded ones may be taken here."""
    return mock.patch.object(socket, "create_server", mock.MagicMock())
