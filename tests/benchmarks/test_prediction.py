"""The experiment that holds plans to real runs, against mock servers."""

import subprocess
import sys
from pathlib import Path

from rigs.tiny_datasets import write_datasets

# Tests may not import the benchmarks, so this runs as its command would, with only the fleet replaced.
ON_MOCKS = """
import sys
from benchmarks import prediction, tables
from spectre.bench.endpoint import Endpoint
from spectre.bench.fleet import Deployment, RunningFleet
from spectre.plan import replay, timing
from tests.doubles.mock_plain_server import MockPlainServer

timing.MOST_STEPS, timing.PASSES = timing.FEWEST_STEPS, 1
replay._WARM_UP_ROUNDS = replay._FEWEST_ROUNDS = 4
plain, target, drafter = (Endpoint(MockPlainServer().__enter__().url) for _ in range(3))
fleet = RunningFleet({"plain": Deployment(plain, None, 1), "auto": Deployment(target, drafter, 2)})
prediction.options.fleet_from = lambda args, setup: fleet
sys.exit(prediction.main() or tables.main(["--results-dir", sys.argv[-1]]))
"""


def test_both_pairs_are_planned_measured_and_tabulated(tmp_path):
    flags = [*write_datasets(tmp_path), "--target", "large", "--draft", "small", "--scale-tokens", "0.1"]
    words = [sys.executable, "-c", ON_MOCKS, *flags, "--trials", "1", "--results-dir", tmp_path]
    text = subprocess.check_output(words, cwd=Path(__file__).parents[2], text=True).split("## prediction")[1]
    for pair in ("small for large, gsm8k", "small for small, sharegpt"):
        lines = [line.split(" | ") for line in text.splitlines() if line.startswith(f"| {pair} |")]
        assert [(line[1], line[5]) for line in lines] == [("1", "12"), ("4", "4"), ("16", "1")]
    assert "of 6 predictions for trials" in text
