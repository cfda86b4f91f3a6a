"""The command that a first run on a card depends on, from measuring to simulating."""

import json
import subprocess
import sys

import pytest


@pytest.mark.server
@pytest.mark.exhaustive
def test_measured_costs_reach_the_simulator(tmp_path):
    def run(*words):
        return subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True)

    costs = tmp_path / "card.json"
    measured = run("benchmarks.costs", "--pair=tiny", "--batches", 1, 4, "--contexts=64", "--output", costs)
    assert measured.returncode == 0, measured.stderr[-3000:]
    cells = json.loads(costs.read_text())["target"]["forwards"]
    assert {(cell["width"], cell["batch"]) for cell in cells} >= {(1, 1), (1, 4), (4, 1), (4, 4), (8, 1)}
    assert "choose one of [64]" in run("benchmarks.simulation", "--costs", costs).stderr
    simulated = run("benchmarks.simulation", "--costs", costs, "--context=64", "--batches=128")
    assert simulated.stdout.count("simulated card") == 4, simulated.stderr[-3000:]
