"""`spectre bench` on a real target that is its own baseline."""

import json

import pytest

from spectre.bench.compare import group_by_case
from spectre.bench.results import Results
from spectre.cli import main

pytestmark = [pytest.mark.server, pytest.mark.main_job]

CALL = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "dry"}
RESPONSES = [
    {"instructions": "Be brief.", "input": "Hello", "output_tokens": 40},
    {"url": "/v1/responses", "body": {"input": [{"role": "user", "content": "Rain?"}, CALL, RESULT]}},
]
TRACE = [{"timestamp": 50 * n, "input_length": 20 + n, "output_length": 40, "hash_ids": [7]} for n in (0, 1)]


@pytest.mark.parametrize(("dataset", "rows"), [("openai", RESPONSES), ("mooncake", TRACE)])
def test_a_replay_is_drafted_and_its_baseline_leaves_no_mark(target, drafter, tmp_path, dataset, rows):
    target.retune(mode="hybrid", width=4)
    before = target.status()["without_drafts"]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [
        "--base-url",
        target.url,
        "--baseline-url",
        target.url,
        "--temperature",
        "0",
        "--max-tokens",
        "40",
    ]
    flags += ["--dataset", dataset, "--dataset-path", str(path), "--prefix-cache", "prime"]
    assert main(["bench", *flags, "--output", str(tmp_path / "run.json")]) == 0
    ((opted_out, row),) = group_by_case(Results.load(tmp_path / "run.json").cells)
    assert row.matching_outputs() == (2, 2)
    assert row.mean("accepted_length") > opted_out.mean("accepted_length") == 1
    status = target.status()
    assert status["without_drafts"] == before
    assert not [cause for cause in status["last_minute"]["held_back"] if cause.startswith("undrafted")]
