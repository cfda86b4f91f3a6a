"""Traces of lengths and hashes, and rows that state their own limit."""

import json
from itertools import pairwise, takewhile
from operator import eq

import pytest

from spectre.bench.data import DataError, PromptLimit, load


@pytest.fixture
def loaded(tmp_path):
    def loaded(*rows, dataset="mooncake", **options):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load(dataset, path, **{"count": 9} | options)

    return loaded


def row(length, *hashes, **more):
    return {"timestamp": 0, "input_length": length, "output_length": 7, "hash_ids": list(hashes), **more}


def test_equal_hashes_give_equal_prefixes_and_nothing_else_does(loaded):
    rows = row(1100, 0, 1, 2), row(1200, 0, 1, 3), row(600.0, 0.0, 1.0), row(512, 4), row(700, 0), row(700, 0)
    prompts = [request.payload()["prompt"].split() for request in loaded(*rows).requests]
    assert list(map(len, prompts)) == [1100, 1200, 600, 512, 700, 700]
    shared = [sum(takewhile(bool, map(eq, a, b))) for a, b in pairwise(prompts)]
    assert shared == [1024, 600, 0, 0, 512]


def test_a_trace_keeps_its_order_times_and_output_lengths_and_skips_what_cannot_run(loaded):
    rows = row(99, timestamp=1500), row(100, 1), row(5, output_length=0), row(9, timestamp=2e3), row(8)
    workload = loaded(*rows, count=2, fit=PromptLimit(108, None))
    assert [(r.path, r.arrival, r.max_tokens) for r in workload.requests] == [
        ("/v1/completions", t, 7) for t in (1.5, 2)
    ]
    assert workload.requests[0].payload()["ignore_eos"]
    assert workload.skipped == {
        "no tokens": 1,
        "too long for the model's context": 1,
        "after the first --num-prompts": 1,
    }


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"messages": []}, "no 'input_length' field"),
        (row(-1), "'input_length' should be a positive whole number"),
        (row(10**12), "'input_length' is 1000000000000"),
        (row(9, output_length="7"), "'output_length' should be"),
        (row(64, 1, 2, 3, 4), "one hash for every 512 of its 64 tokens"),
        (row(9, hash_ids="[1]"), "'hash_ids' should list"),
        (row(9, timestamp="12:00"), "number of milliseconds"),
    ],
)
def test_a_broken_row_is_named(loaded, broken, cause):
    with pytest.raises(DataError, match=f"line 2: .*{cause}"):
        loaded(row(9), broken)


def test_a_plan_takes_neither_made_up_text_nor_responses(loaded):
    with pytest.raises(DataError, match="no text to predict from"):
        loaded(row(9), only_timed=False)
    workload = loaded({"input": "a"}, {"prompt": "b"}, dataset="openai", only_timed=False)
    assert workload.skipped == {"/v1/responses returns no token ids": 1}


@pytest.mark.parametrize(
    ("dataset", "fields", "limit"),
    [
        ("openai", {"prompt": "a", "max_tokens": 500}, "max_tokens"),
        ("openai", {"url": "/v1/responses", "body": {"input": "a"}}, "max_output_tokens"),
        ("gsm8k", {"question": "a"}, "max_tokens"),
        ("sharegpt", {"conversations": [{"from": "human", "value": "a"}]}, "max_tokens"),
        ("longbench", {"dataset": "qasper", "context": "a", "input": "b"}, "max_tokens"),
        ("mooncake", {"input_length": 5}, "max_tokens"),
    ],
)
def test_a_rows_output_tokens_is_its_limit_unless_a_flag_gives_one(loaded, dataset, fields, limit):
    for max_tokens, expected in ((None, 33), (4, 4)):
        (request,) = loaded(fields | {"output_tokens": 33}, dataset=dataset, max_tokens=max_tokens).requests
        assert request.payload()[limit] == expected and "output_tokens" not in request.payload()
