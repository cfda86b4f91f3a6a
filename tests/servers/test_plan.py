"""`spectre plan` on the shared servers."""

import json
from dataclasses import replace

import pytest
from rich.console import Console

from rigs.traffic import prompt_of
from spectre.bench.client import Load
from spectre.bench.data import Request, Workload
from spectre.cli import main
from spectre.plan import pairing, report, timing
from spectre.plan.forecast import forecast
from spectre.plan.server import Server

pytestmark = pytest.mark.server
TOKENS = 12


def test_the_acceptance_is_that_of_the_drafters_own_choices(plain, drafter, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "MOST_STEPS", timing.FEWEST_STEPS)
    prompts = [prompt_of(seed) for seed in range(3)]
    bodies = [{"prompt": prompt, "temperature": 0, "max_tokens": TOKENS} for prompt in prompts]
    (path := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    urls = ["--base-url", plain.url, "--draft-url", drafter.url]
    data = ["--dataset", "openai", "--dataset-path", str(path)]
    assert main(["plan", *urls, *data, "--concurrency", "1", "2", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)

    replies = [(prompt, plain.tokens(prompt, TOKENS)) for prompt in prompts]
    steps = [(prompt + reply[:at], token) for prompt, reply in replies for at, token in enumerate(reply)]
    guesses = drafter.generate([context for context, _ in steps], 1)
    hits = [guess["output_ids"] == [token] for guess, (_, token) in zip(guesses, steps, strict=True)]
    assert 0 < sum(hits) < len(hits) == document["scored_tokens"]
    assert document["acceptance"] == pytest.approx(sum(hits) / len(hits))
    assert [each["concurrency"] for each in document["predictions"]] == [1, 2]
    assert all(1 <= each["accepted_length"] <= 8 for each in document["predictions"])
    assert all(
        each["speedup_low"] < each["speedup"] < each["speedup_high"] for each in document["predictions"]
    )
    assert not any("refuses" in warning for warning in document["warnings"])


def test_servers_show_the_same_pairing_as_their_files(plain, drafter, monkeypatch):
    servers = [Server.discover("--url", server.url) for server in (plain, drafter)]
    from_files = pairing.pair_up(*servers)
    monkeypatch.setattr(pairing, "model_file", lambda model, name: None)
    assert pairing.pair_up(*servers) == from_files


def test_a_server_that_speculates_is_timed_by_its_rounds(target, drafter, monkeypatch):
    """SGLang's own algorithms need a GPU, so a target that does not opt out stands in for one."""
    monkeypatch.setattr(timing, "MOST_STEPS", TOKENS)
    target.retune(mode="serial", width=4)
    large, small = (Server.discover("--url", server.url) for server in (target, drafter))
    flags = {"speculative_algorithm": "STANDALONE", "speculative_num_draft_tokens": 4}
    bodies = [{"prompt": prompt_of(seed), "temperature": 0, "ignore_eos": True} for seed in range(3)]
    workload = Workload(
        "own", [Request(str(n), [], 4 * TOKENS, body) for n, body in enumerate(bodies)], {}, 0
    )
    servers = replace(large, info=large.info | flags), small
    found = forecast(servers, lambda limit: workload, Load(), [1], Console(quiet=True))
    assert 1.2 < found.pair.accepted_length_today <= 4
    assert "as fast as with STANDALONE" in report.verdict(found)

    before, timer = target.total("sequence_rounds"), timing.Timer(servers[0], 1, [prompt_of(0)])
    (stream,) = timer._send([prompt_of(0)], 4 * TOKENS)
    assert stream.first < stream.last and stream.steps < 4 * TOKENS - 1
    assert stream.steps == pytest.approx(target.total("sequence_rounds") - before, abs=1)
