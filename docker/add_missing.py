"""Installs what SPECTRE needs and the base image lacks, and changes no package that the image has.

SGLang's images override some of their own pins, NCCL's for one, and a plain `pip install` would undo that.
"""

import subprocess
import sys
import tempfile
from importlib.metadata import distributions, requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version


def installed_versions() -> dict[str, Version]:
    versions: dict[str, Version] = {}
    for distribution in distributions():
        try:
            versions.setdefault(canonicalize_name(distribution.name or ""), Version(distribution.version))
        except (InvalidVersion, TypeError):  # Some of Ubuntu's own packages, which pip cannot pin either.
            continue
    return versions


def missing_requirements(versions: dict[str, Version]) -> list[str]:
    missing = []
    for needed in map(Requirement, requires("sglang-spectre") or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        version = versions.get(canonicalize_name(needed.name))
        if version is None and needed.name != "sglang":
            missing.append(str(needed))
        elif version is None or not needed.specifier.contains(version, prereleases=True):
            found = f"{needed.name} {version}" if version else f"no {needed.name}"
            sys.exit(f"SPECTRE needs {needed}, but the base image has {found}; choose another SGLANG_IMAGE")
    return missing


def main() -> None:
    versions = installed_versions()
    if missing := missing_requirements(versions):
        with tempfile.NamedTemporaryFile("w") as pins:
            pins.writelines(f"{name}=={version}\n" for name, version in versions.items())
            pins.flush()
            pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", pins.name]
            if subprocess.run([*pip, *missing]).returncode:
                sys.exit(f"SPECTRE could not add {', '.join(missing)} beside the base image's packages")


if __name__ == "__main__":
    main()
