"""SGLang has every name in our tables, so that an upgrade shows what moved."""

import pkgutil
from importlib import metadata

from spectre import host
from spectre.host.release import tables
from tests.host import installed
from tests.host.installed import REWRITE, find


def changes(pinned, actual):
    return [
        f"{path}: pinned ({pinned.get(path, 'nothing')}), found ({actual.get(path, 'nothing')})"
        for path in sorted(pinned.keys() | actual.keys())
        if pinned.get(path) != actual.get(path)
    ]


def test_the_tables_are_for_the_installed_version():
    assert metadata.version("sglang") == tables.VERSION


def test_every_import_resolves():
    found = {name: find(path) for name, path in host.PATHS.items()}
    assert not [name for name in found if found[name] is None], "SGLang has moved these; mend IMPORTS"
    assert all(getattr(host, name) is found[name] for name in found)
    assert len(found) == sum(len(names.split()) for names in tables.IMPORTS.values()), "a name is there twice"


def test_every_hook_joins_a_function_of_sglangs_to_one_of_ours():
    assert not [target for target in installed.HOOKED if not callable(find(target))]
    kinds = {kind for hooks in (*installed.PLUGIN_HOOKS, tables.CPU_HOOKS) for kind, _ in hooks.values()}
    assert kinds <= host.HookType.__members__.keys()
    ours = [f"plugin.{name}" for hooks in installed.PLUGIN_HOOKS for _, name in hooks.values()]
    ours += [f"cpu.{name}" for _, name in tables.CPU_HOOKS.values()]
    ours += [f"plugin.{name}" for name in (*tables.OURS.values(), *tables.CHECKS)]
    assert all(callable(pkgutil.resolve_name(f"spectre.{name}")) for name in ours)


def test_all_that_we_hook_call_or_override_takes_the_same_arguments():
    problems = changes(installed.pinned(), installed.signatures())
    assert not problems, "\n".join([f"Check our use of each, then run `{REWRITE}`:", *problems])


def test_a_changed_signature_is_named():
    assert changes({"f": "a", "g": "b", "h": ""}, {"f": "a, b", "h": ""}) == [
        "f: pinned (a), found (a, b)",
        "g: pinned (b), found (nothing)",
    ]
