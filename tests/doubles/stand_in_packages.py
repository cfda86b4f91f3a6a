"""Distributions that are nothing but their metadata, installed or as wheels."""

import zipfile


def _metadata(name, version, requires, entry_points):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        "METADATA": "\n".join([*lines, *(f"Requires-Dist: {needed}" for needed in requires), ""]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": entry_points,
    }
    folder = f"{name}-{version}.dist-info"
    files["RECORD"] = "".join(f"{folder}/{file},,\n" for file in [*files, "RECORD"])
    return {f"{folder}/{file}": text for file, text in files.items()}


def add_package(site, name, version, requires=(), entry_points=""):
    for path, text in _metadata(name, version, requires, entry_points).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


def add_wheel(folder, name, version, requires=(), entry_points=""):
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in _metadata(name, version, requires, entry_points).items():
            wheel.writestr(member, text)
    return path
