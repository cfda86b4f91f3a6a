"""The command that a first run on a card depends on, from measuring to simulating and serving."""

import json
import subprocess
import sys

import pytest


@pytest.mark.server
@pytest.mark.exhaustive
def test_measured_costs_reach_the_simulator_and_scripted_servers(tmp_path):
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
    document = json.loads(costs.read_text())
    for cell in document["draft"]["forwards"] + document["draft"]["prefills"]:
        cell["milliseconds"] = 0.1  # On a busy machine, the emulated drafter would be too slow to be heard.
    costs.write_text(json.dumps(document))
    output, sizes = tmp_path / "servers.json", ("--prompt=64", "--batches=4", "--tokens=32", "--trials=1")
    served = run("benchmarks.card", "--pair=tiny", "--costs", costs, *sizes, "--output", output)
    assert served.returncode == 0, served.stderr[-3000:]
    fixed = [cell for cell in json.loads(output.read_text())["cells"] if cell["system"] == "hybrid"]
    assert [cell["drafter"] for cell in fixed] == ["sharing the card", "emulated"]
    assert all(cell["totals"]["accepted_tokens"] for cell in fixed)
