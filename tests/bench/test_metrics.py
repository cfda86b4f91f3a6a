import pytest

from spectre.bench import metrics
from spectre.bench.client import Load, LocalTraffic, Reply, send_all
from spectre.bench.compare import group_by_case
from spectre.bench.data import Request
from spectre.bench.endpoint import Endpoint
from spectre.bench.metrics import Prices
from tests.doubles.mock_server import MockServer


def requests(*texts, tokens=7):
    return [Request(str(n), [{"role": "user", "content": text}], tokens) for n, text in enumerate(texts)]


def test_tokens_come_from_usage_and_a_role_chunk_is_no_token():
    with MockServer(role="target", step_seconds=0.03) as server:
        (good, bad), _ = send_all(Endpoint(server.url), requests("hi", "fail"), Load())
    assert (good.tokens, good.text) == (7, "w " * 7)
    assert good.chunk_times[0] - good.sent >= 0.03
    assert bad.error == "out of memory"


def test_concurrency_is_reached_and_not_exceeded():
    with MockServer(step_seconds=0.02) as server:
        send_all(Endpoint(server.url), requests(*"abcdefg"), Load(concurrency=3))
    assert server.most_in_flight == 3


def test_poisson_arrivals_are_spread_and_local_traffic_runs_beside_them():
    with MockServer() as target, MockServer(step_seconds=0.005) as drafter:
        local = LocalTraffic(Endpoint(drafter.url), qps=50)
        replies, own = send_all(Endpoint(target.url), requests(*"a" * 20, tokens=2), Load(20, rate=50), local)
    assert replies[-1].sent - replies[0].sent > 0.2
    assert len(own) > 3
    assert {reply.tokens for reply in own} == {16}


def test_rates_latencies_and_revenue():
    replies = [
        Reply("a", 0, [1, 3], prompt_tokens=100, tokens=11),
        Reply("b", 0, [2, 4], prompt_tokens=100, tokens=11),
        Reply("c", 4, [9, 10], prompt_tokens=100, tokens=21),
        Reply("d", 4, error="lost"),
    ]
    local = [Reply("e", 0, [1, 2], tokens=50), Reply("late", 9, [11, 12], tokens=50)]
    figures = metrics.client_metrics(replies, local, 2, Prices(1000, 10_000), Prices(0, 2000))
    assert figures["decode_tokens_per_second"] == 40 / 4
    assert figures["decode_tokens_per_second_per_user"] == 40 / 5
    assert figures["tokens_per_second_per_device"] == 43 / 10 / 2
    assert (figures["ttft_p50"], figures["tpot_p50"], figures["failed"]) == (2, 0.2, 1)
    assert figures["native_ttft_p50"] == 1.5
    assert figures["revenue_per_device_per_1000s"] == pytest.approx((0.3 + 0.43 + 0.1) * 100 / 2)


def test_server_counters_are_differenced_and_summed_over_ranks():
    def state(rounds, tokens, parallel):
        totals = {"sequence_rounds": rounds, "committed_tokens": tokens}
        return {"totals": totals, "rounds": {"parallel": parallel, "ordinary": rounds - parallel}}

    figures = metrics.speculation_metrics(
        [state(100, 100, 100)] * 2, [state(110, 120, 105), state(110, 140, 100)]
    )
    assert (figures["accepted_length"], figures["parallel_share"], figures["rollback_ratio"]) == (
        3,
        0.25,
        None,
    )


def cell(system, rate, prompt_rates, repeat=0, digests="xy", concurrency=1):
    return {
        "system": system,
        "variant": "",
        "workload": "set",
        "requests_digest": "",
        "load": {"concurrency": concurrency, "temperature": 0},
        "repeat": repeat,
        "metrics": {"decode_tokens_per_second": rate},
        "requests": [
            {"decode_tokens_per_second": r, "text_digest": d, "tokens": 13}
            for r, d in zip(prompt_rates, digests, strict=True)
        ],
    }


def test_ratios_pair_prompts_then_repeats_and_never_cross_loads():
    cells = [
        cell("plain", 2, [1, 4]),
        cell("auto", 5, [3, 8], digests="xz"),
        cell("auto", 9, [9, 9], concurrency=4),
    ]
    (plain, auto), (loaded,) = group_by_case(cells)
    assert str(auto.ratio_to(auto.plain)) == "2.50× (2.00–3.00)"
    assert (auto.matching_outputs(), plain.matching_outputs(), loaded.plain) == ((1, 2), None, None)
    (_, auto), _ = group_by_case([*cells, cell("plain", 4, [4, 4], 1), cell("auto", 6, [6, 6], 1)])
    assert str(auto.ratio_to(auto.plain)) == "2.05× (1.50–2.50)"


def test_a_plain_run_under_the_same_conditions_is_the_baseline():
    absent = {"variant": "absent drafter"}
    cells = [cell("plain", 2, [2, 2]), cell("plain", 4, [4, 4]) | absent]
    cells += [cell("auto", 4, [4, 4]) | absent, cell("auto", 4, [4, 4]) | {"variant": "p=0.1"}]
    (rows,) = group_by_case(cells)
    assert [row.ratio_to(row.plain).mean for row in rows[2:]] == [1, 2]


def test_a_sampled_request_carries_no_seed():
    with MockServer() as server:
        send_all(Endpoint(server.url), requests("hi"), Load(temperature=1, seed=3))
    ((_, body),) = server.requests
    assert body["temperature"] == 1 and "seed" not in body
