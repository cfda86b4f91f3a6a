"""What the installed SGLang has under the names in our tables.

`python -m tests.host.installed` rewrites that version's file of signatures.
"""

import inspect
import pkgutil
from pathlib import Path

from spectre.host import PATHS
from spectre.host.release import tables

_FILES = {"0.5.23": "signatures.txt", "1.0.1": "signatures_1_0.txt"}
PINNED = Path(__file__).with_name(_FILES[tables.VERSION])
REWRITE = "python -m tests.host.installed"
PLUGIN_HOOKS = [tables.LAUNCH, *(hooks for role in tables.BY_ROLE.values() for hooks in role.values())]
HOOKED = {f"srt.{target}" for hooks in PLUGIN_HOOKS for target in hooks} | tables.CPU_HOOKS.keys()


def find(path):
    """None if SGLang has nothing of this name."""
    from sglang.srt.plugins import load_plugins

    load_plugins()  # Without an accelerator, some of SGLang's modules import only on our platform.
    try:
        return pkgutil.resolve_name(f"sglang.{path}")
    except (ImportError, AttributeError):
        return None


def signatures():
    """The parameters of all that we hook or import, and of the methods that the file already lists."""
    found = {path: find(path) for path in sorted({*HOOKED, *PATHS.values(), *pinned()})}
    return {
        path: ", ".join(map(_parameter, inspect.signature(thing).parameters.values()))
        for path, thing in found.items()
        if inspect.isroutine(thing) or (callable(thing) and path in {*HOOKED, *pinned()})
    }


def pinned():
    return dict(line[:-1].split("(") for line in PINNED.read_text().splitlines())


def _parameter(parameter):
    """`name=` has a default, and `:name` is given only by keyword."""
    bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
    named = ":" if parameter.kind is parameter.KEYWORD_ONLY else ""
    return f"{named}{bare}{'' if parameter.default is parameter.empty else '='}"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{path}({parameters})\n" for path, parameters in signatures().items()))
