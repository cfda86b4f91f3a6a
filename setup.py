"""Builds the extensions and places the start-up file; everything else is in pyproject.toml."""

import platform
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Command, setup

START_UP_FILE = "spectre/sglang_spectre.pth"


class InstallBesidePackages(Command):
    """Python reads a .pth file only there. It passes for a header, since editable installs copy those."""

    def initialize_options(self) -> None:
        self.install_dir = None

    def finalize_options(self) -> None:
        self.set_undefined_options("install", ("install_lib", "install_dir"))

    def run(self) -> None:
        self.mkpath(self.install_dir)
        self.copy_file(START_UP_FILE, self.install_dir)


extensions = [
    Pybind11Extension(
        "spectre._link",
        sources=sorted(glob("csrc/*.cpp")),
        depends=sorted(glob("csrc/*.h")),
        cxx_std=17,
        extra_compile_args=["-O2", "-Wall", "-Wextra", "-pthread"],
        extra_link_args=["-pthread"],
        libraries=["dl"],
    ),
    Pybind11Extension(
        "spectre._lookup",
        sources=sorted(glob("csrc/lookup/*.cpp")),
        depends=sorted(glob("csrc/lookup/*.h")),
        cxx_std=17,
        extra_compile_args=["-O2", "-Wall", "-Wextra"],
    ),
]
if platform.machine() == "x86_64":
    extensions.append(
        Pybind11Extension(
            "spectre.cpu._matmul",
            sources=["csrc/cpu/matmul.cpp"],
            cxx_std=17,
            extra_compile_args=["-O2", "-Wall", "-Wextra", "-ffp-contract=fast", "-fopenmp"],
            extra_link_args=["-fopenmp"],
            # Without OpenMP the CPU platform uses torch's own products, and a GPU never needs it.
            optional=True,
        )
    )

setup(ext_modules=extensions, headers=[START_UP_FILE], cmdclass={"install_headers": InstallBesidePackages})
