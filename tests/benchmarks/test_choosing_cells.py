import json
from collections import Counter

import pytest

from benchmarks import headline, noise, throughput
from benchmarks.runner import main


@pytest.fixture
def flags(tmp_path):
    rows = {
        "gsm8k": {"question": "What is 2 + 2?", "answer": "#### 4"},
        "sharegpt": {"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]},
        "spec-bench": {"question_id": 1, "category": "summarization", "turns": ["News of the day. " * 140]},
    }
    flags = ["--dry-run", "--results-dir", str(tmp_path)]
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text((json.dumps(row) + "\n") * 16)
        flags += [f"--{name}", str(tmp_path / f"{name}.jsonl")]
    return flags


def test_chosen_cells_bring_their_baselines_and_repeat_until_they_have_enough_trials(flags, capsys):
    experiments = [module.EXPERIMENT for module in (headline, throughput, noise)]
    cells = ["gsm8k, concurrency 1, hybrid", "gsm8k, concurrency 4, auto", "*twin"]
    assert main(experiments, [*flags, "--trials", "7", "--cells", *cells]) == 0
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert Counter(line.removeprefix("  gsm8k, concurrency ") for line in listed) == {
        "1, plain": 1 + 4,
        "1, hybrid": 1,
        "1, plain-twin": 4,
        "4, plain": 7,
        "4, auto": 7,
    }


def test_a_pattern_that_matches_no_cell_is_named(flags, capsys):
    assert main([headline.EXPERIMENT], [*flags, "--cells", "*auto", "*hybird"]) == 1
    assert "no cell matches '*hybird'" in capsys.readouterr().err
