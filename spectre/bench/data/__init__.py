"""Benchmark data sets, read from the files as users download them."""

from spectre.bench.data.loading import add_arguments, load, load_from_arguments
from spectre.bench.data.workload import DataError, PromptLimit, Request, Workload

__all__ = ["DataError", "PromptLimit", "Request", "Workload", "add_arguments", "load", "load_from_arguments"]
