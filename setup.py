"""Builds the extensions; everything else is in pyproject.toml."""

import platform
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

extensions = [
    Pybind11Extension(
        "spectre._link",
        sources=sorted(glob("csrc/*.cpp")),
        depends=sorted(glob("csrc/*.h")),
        cxx_std=17,
        extra_compile_args=["-O2", "-Wall", "-Wextra", "-pthread"],
        extra_link_args=["-pthread"],
        libraries=["dl"],
    )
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

setup(ext_modules=extensions)
