"""What the installed SGLang has under the names in our tables.

`python -m tests.host.installed` rewrites that version's file of signatures.
"""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
from pathlib import Path

from spectre.host import PATHS
from spectre.host.release import SUPPORTED, tables
from tests.host import reach

_FILES = {"0.5.23": "signatures.txt", "1.0.1": "signatures_1_0.txt"}
PINNED = Path(__file__).with_name(_FILES[tables.VERSION])
REWRITE = "python -m tests.host.installed"
SERVER_SIDE = ("plugin/**/*.py", "cpu/**/*.py")
OTHERS_FILES = {path for each in SUPPORTED.values() for path in each.OWN_FILES} - {*tables.OWN_FILES}
MODULE_OF = {name: module for module, names in tables.IMPORTS.items() for name in names.split()}
MEMBERS = {owner: set(names.split()) for owner, names in tables.MEMBERS.items()}
PLUGIN_HOOKS = [tables.LAUNCH, *(hooks for role in tables.BY_ROLE.values() for hooks in role.values())]
HOOKED = {f"srt.{target}" for hooks in PLUGIN_HOOKS for target in hooks} | tables.CPU_HOOKS.keys()


def read(*folders):
    """Our source as it runs on this version, with the names that the tables themselves give it."""
    used = reach.read(*folders, without=OTHERS_FILES)
    used.words |= {*tables.REFUSED, tables.SLOT_TRANSLATOR}
    used.imported = {name: place for name, place in used.imported.items() if name not in tables.OURS}
    return used


def find(path):
    """None if SGLang has nothing of this name."""
    from sglang.srt.plugins import load_plugins

    load_plugins()  # Without an accelerator, some of SGLang's modules import only on our platform.
    try:
        return pkgutil.resolve_name(f"sglang.{path}")
    except (ImportError, AttributeError):
        return None


def has_member(owner, name):
    if inspect.isfunction(inspect.unwrap(owner)):
        return re.search(rf"\.{name}\b", inspect.getsource(owner)) is not None
    if getattr(owner, "_NS_PATH", "").endswith(f".{name}"):  # A group of arguments, inside another
        return True
    return hasattr(owner, name) or any(name in _in_source(cls) for cls in getattr(owner, "__mro__", ()))


def is_record(cls):
    """Built from its fields' names, so its members pin it, and a new field changes nothing for us."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__struct_fields__")


def signatures():
    """The parameters of all that we hook, call or override."""
    used = read(*SERVER_SIDE)
    bases = _our_bases() & MODULE_OF.keys()
    called = {PATHS[name] for name in used.called & PATHS.keys()}
    called |= {f"{PATHS[name]}.__init__" for name in bases}
    members = {f"srt.{owner}.{name}" for owner, names in MEMBERS.items() for name in names}
    found = {path: find(path) for path in sorted(HOOKED | called | members)}
    return {
        path: ", ".join(map(_parameter, inspect.signature(thing).parameters.values()))
        for path, thing in found.items()
        if inspect.isfunction(thing)
        or inspect.ismethod(thing)
        or (path not in members and inspect.isclass(thing) and not is_record(thing))
        or (path in HOOKED and callable(thing))
    }


def pinned():
    return dict(line[:-1].split("(") for line in PINNED.read_text().splitlines())


def _parameter(parameter):
    """`name=` has a default, and `:name` is given only by keyword."""
    bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
    named = ":" if parameter.kind is parameter.KEYWORD_ONLY else ""
    return f"{named}{bare}{'' if parameter.default is parameter.empty else '='}"


@functools.cache
def _in_source(cls):
    if not cls.__module__.startswith("sglang."):
        return set()
    node = _classes_in(cls.__module__).get(cls.__name__)
    if node is None:
        return set()
    # Any other class that only reads a member may have lost it.
    return reach.members_of(node, is_base=cls.__name__ in _our_bases()) | reach.buffers_of(node)


@functools.cache
def _our_bases():
    return {use.holder for use in read(*SERVER_SIDE).overrides}


@functools.cache
def _classes_in(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in (*ast.walk(tree), *tree.body) if isinstance(node, ast.ClassDef)}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{path}({parameters})\n" for path, parameters in signatures().items()))
