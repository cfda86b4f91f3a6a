"""Keeps the plugin loaded when SGLANG_PLATFORM names another vendor's platform.

SGLang then skips each distribution that has a platform of its own, as ours does, and runs none of its code.
So `sglang_spectre.pth` calls us as Python starts, and we list the plugin under a second distribution's name.
"""

import os
import sys
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from spectre.cpu.gpu_signs import CPU_PLATFORM

_METADATA = {
    "METADATA": "Name: sglang-spectre-plugin\nVersion: 0\n",
    "entry_points.txt": "[sglang.srt.plugins]\nspectre = spectre.plugin:register\n",
}


class _PluginAlone(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[2] / path


class _Finder(DistributionFinder):
    def find_spec(self, *args: Any) -> None:
        """It has no modules of its own."""

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        # Installers ask folder by folder, and must not list or freeze a package that no index has.
        asks_for_all = context is None or (context.name is None and context.path is sys.path)
        return [_PluginAlone()] if asks_for_all else []


_FINDER = _Finder()


def keep_plugin() -> None:
    if os.environ.get("SGLANG_PLATFORM", "") not in ("", CPU_PLATFORM) and _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
