"""SGLang's own loader, with SGLANG_PLATFORM naming a stand-in vendor."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.doubles.stand_in_packages import add_package

ROOT = Path(__file__).parents[2]
VENDOR = """
def activate():
    return "sglang.srt.platforms.interface:SRTPlatform"
"""
# Reads our start-up file as Python does in site-packages.
START = f"import site; site.addpackage({str(ROOT / 'spectre')!r}, 'sglang_spectre.pth', set())\n"
LOAD = """
import argparse, json, os
from sglang.srt import plugins
from sglang.srt.platforms import current_platform
from sglang.srt.server_args import ServerArgs

plugins.load_plugins()
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
os.environ["SGLANG_PLUGINS"] = "vendor"
filtered = plugins.load_plugins_by_group(plugins.GENERAL_PLUGINS_GROUP, plugins._get_excluded_dists())
print(json.dumps([type(current_platform).__name__, "--spectre-role" in parser.format_usage(), [*filtered]]))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "vendor.py").write_text(VENDOR)
    add_package(tmp_path, "vendor", "1", entry_points="[sglang.srt.platforms]\nvendor = vendor:activate\n")

    def run(program, platform):
        environment = os.environ | {"SGLANG_PLATFORM": platform, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
        output = subprocess.check_output([sys.executable, "-c", START + program], env=environment, text=True)
        return output.splitlines()[-1]

    return run


def test_the_plugin_loads_on_the_vendors_platform_unless_it_is_filtered_out(run):
    assert json.loads(run(LOAD, "vendor")) == ["SRTPlatform", True, []]


@pytest.mark.parametrize(("platform", "copies"), [("", 1), ("spectre_cpu", 1), ("vendor", 2)])
def test_the_plugin_is_listed_again_only_where_it_would_be_skipped(run, platform, copies):
    program = (
        "from importlib.metadata import entry_points\n"
        "print([plugin.value for plugin in entry_points(group='sglang.srt.plugins', name='spectre')])"
    )
    assert run(program, platform) == str(["spectre.plugin:register"] * copies)


def test_installers_see_no_second_package(run):
    program = (
        "import sys; from importlib.metadata import distributions\n"
        "print(sorted({d.name for p in sys.path for d in distributions(path=[p]) if 'spectre' in d.name}))"
    )
    assert run(program, "vendor") == "['sglang-spectre']"


@pytest.mark.parametrize("platform", ["", "spectre_cpu"])
def test_python_starts_without_us_unless_a_vendor_is_named(run, platform):
    assert run("import sys; print('spectre' in sys.modules)", platform) == "False"


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_each_kind_of_install_puts_the_file_where_python_reads_it(tmp_path, kind):
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    sources = ("csrc/cpu/matmul.cpp", "csrc/module.cpp", "csrc/lookup/module.cpp")
    for name in ("spectre/cpu/__init__.py", *sources):  # Empty, to be quick.
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    start_up_file = Path(shutil.copy(ROOT / "spectre/sglang_spectre.pth", tmp_path / "spectre"))
    build = f"from setuptools import build_meta; build_meta.build_{kind}('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.read(start_up_file.name) == start_up_file.read_bytes()
