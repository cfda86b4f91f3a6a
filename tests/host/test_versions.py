"""The places that name a version of SGLang agree, and one version's tables follow from another's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from spectre.host import differences
from spectre.host.release import SUPPORTED

ROOT = Path(__file__).parents[2]


def test_the_package_requires_a_version_that_has_tables():
    (required,) = re.findall(r'"sglang([<>=].*)"', (ROOT / "pyproject.toml").read_text())
    others = ["0.5.22", "0.5.24", "0.6.0", "1.0.0", "1.0.2", "1.1.0"]
    assert list(SpecifierSet(required).filter([*SUPPORTED, *others])) == list(SUPPORTED)


def test_make_installs_each_version_and_the_image_has_the_first():
    assert re.findall(r"sglang==([\d.]+)", (ROOT / "Makefile").read_text()) == list(SUPPORTED)
    assert re.findall(r"sglang:v([\d.]+)", (ROOT / "Dockerfile").read_text()) == list(SUPPORTED)[:1]


@pytest.mark.parametrize(
    ("installed", "tables", "is_refused"),
    [
        ("0.5.23+cu130", "0.5.23", False),
        ("1.0.1", "1.0.1", False),
        ("0.5.22", "0.5.23", True),
        ("1.1", "1.0.1", True),
    ],
)
def test_the_installed_version_chooses_the_tables(tmp_path, installed, tables, is_refused):
    (folder := tmp_path / f"sglang-{installed}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: sglang\nVersion: {installed}\n")
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from spectre.host import release;"
        "print(release.tables.VERSION, bool(release.refusal()), 'sglang' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert output.split() == [tables, str(is_refused), "False"]


def test_differences_keep_all_that_they_do_not_name():
    table = {"a": "x y", "b": "z", "c": "w"}
    assert differences.names(table, {"a": "x", "b": "*"}, {"a": "y v", "d": "u"}) == {
        "a": "y v",
        "c": "w",
        "d": "u",
    }
    assert differences.entries(table, ["a"], {"d": "u"}) == {"b": "z", "c": "w", "d": "u"}
    with pytest.raises(ValueError):
        differences.names(table, {"a": "z"}, {})
    with pytest.raises(KeyError):
        differences.entries(table, ["d"], {})
