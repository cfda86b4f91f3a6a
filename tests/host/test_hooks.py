"""Pins what SPECTRE hooks in SGLang, so that an upgrade shows what moved."""

import inspect
import pkgutil
from importlib import metadata
from pathlib import Path

import pytest

PINNED = dict(
    line[:-1].split("(") for line in Path(__file__).with_name("hook_signatures.txt").read_text().splitlines()
)


@pytest.fixture(scope="module", autouse=True)
def _plugins():
    from sglang.srt.plugins import load_plugins

    load_plugins()


@pytest.mark.parametrize("target", PINNED)
def test_the_target_exists_and_takes_the_same_arguments(target):
    owner, _, attribute = f"sglang.{target}".rpartition(".")
    function = getattr(pkgutil.resolve_name(owner), attribute)
    assert ", ".join(inspect.signature(function).parameters) == PINNED[target]


def test_every_hook_is_pinned_and_names_a_function_of_ours():
    from spectre.host import sglang_0_5 as hooks

    tables = [hooks.LAUNCH, *(table for role in hooks.BY_ROLE.values() for table in role.values())]
    assert {f"srt.{target}" for table in tables for target in table} | set(hooks.CPU_HOOKS) == set(PINNED)
    assert all(callable(pkgutil.resolve_name(f"spectre.plugin.{n}")) for t in tables for _, n in t.values())
    assert f"sglang=={hooks.VERSION}" in metadata.requires("sglang-spectre")
