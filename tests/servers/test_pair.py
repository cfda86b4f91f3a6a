"""A target with a real drafter, through the OpenAI client."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from scipy.stats import chi2_contingency

from rigs.servers import assert_whole, eventually, together
from rigs.traffic import Traffic, prompt_of, stream
from spectre.bench.compare import group_by_case
from spectre.bench.results import Results
from spectre.cli import main
from spectre.settings import MODES
from tests.doubles.penalised import penalised_reply
from tests.doubles.raw_target import assert_branches_continue_as_the_drafter_would
from tests.servers.merging import BEAMS, KINDS, assert_sharing_changes_nothing

pytestmark = [pytest.mark.server, pytest.mark.main_job]


def chat(server, topic, count, streamed=False, **options):
    reply = server.client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": f"Tell me about {topic}"}],
        max_tokens=count,
        stream=streamed,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}, **options.pop("extra_body", {})},
        **{"temperature": 0, **options},
    )
    if streamed:
        return ["".join(chunk.choices[0].delta.content or "" for chunk in reply)]
    return [choice.message.content for choice in reply.choices]


@pytest.mark.parametrize("mode", MODES)
def test_greedy_replies_equal_plain_decoding_alone_and_in_a_changing_batch(plain, target, drafter, mode):
    target.retune(mode=mode, width=4)
    before = target.status()
    with target.accepting_drafts():
        for streamed in (False, True):
            assert chat(target, mode, 120, streamed) == chat(plain, mode, 120, streamed)

    def join_late(index):
        time.sleep(0.03 * index)
        return chat(target, index, 20 + 9 * index, streamed=bool(index % 2))

    with target.accepting_drafts():
        assert together(join_late, range(12)) == together(lambda i: chat(plain, i, 20 + 9 * i), range(12))
    after = target.status()
    if mode in after["rounds"]:
        assert after["rounds"][mode] > before["rounds"][mode]
    assert_whole(drafter)


def frequencies(server, draws, sampling, seeded):
    """Counts of the token at each of positions 2 to 5."""
    settings = [{"max_new_tokens": 6, "temperature": 1, **sampling} for _ in range(draws)]
    for seed, setting in enumerate(settings if seeded else ()):
        setting["sampling_seed"] = seed
    body = {"input_ids": [prompt_of(4, 3)] * draws, "sampling_params": settings}
    replies = [reply["output_ids"] for reply in server.post("/generate", body).json()]
    return [Counter(tokens[position] for tokens in replies) for position in range(1, 5)]


def agreement(first, second):
    """The least p-value, over the positions, for the counts coming from one distribution."""
    values = []
    for one, other in zip(first, second, strict=True):
        common = [token for token, count in (one + other).items() if count >= 20]
        table = [[*(c[t] for t in common), 1 + c.total() - sum(c[t] for t in common)] for c in (one, other)]
        values.append(chi2_contingency(table).pvalue)
    return min(values)


@pytest.mark.parametrize(
    ("sampling", "draws"), [({}, 1000), ({"top_k": 3}, 2000), ({"top_p": 0.8, "temperature": 1.3}, 1000)]
)
def test_sampled_tokens_follow_the_targets_distribution(plain, target, drafter, sampling, draws):
    target.retune(mode="serial", width=4)
    expected, accepted = frequencies(plain, draws, sampling, seeded=True), target.total("accepted_tokens")
    assert agreement(frequencies(target, draws, sampling, seeded=False), expected) > 1e-6
    assert target.total("accepted_tokens") > accepted + draws // 10
    if not sampling:
        # A verifier that accepts too readily leans towards the likeliest token, as this sampler does.
        assert agreement(frequencies(target, draws, {"temperature": 0.6}, seeded=False), expected) < 1e-6


def test_min_p_is_applied_at_every_position(plain, target, drafter):
    target.retune(mode="serial", width=4)
    assert target.tokens(prompt_of(1), 80, temperature=1.0, min_p=1.0) == plain.tokens(prompt_of(1), 80)


def test_n_choices_differ_and_are_drafted_apart(target, drafter):
    target.retune(mode="ordinary", width=4)
    held = []
    choices, _ = together(
        lambda job: job(),
        [
            lambda: chat(target, "choices", 300, temperature=1, n=4),
            lambda: eventually(lambda: held.append(drafter.status()["sequences"]) or held[-1] == 4),
        ],
    )
    assert len(set(choices)) == 4


@pytest.mark.parametrize(("priority", "steps"), [(1, 3), (1, 10), (0, 1)])
def test_the_drafters_own_requests_are_unchanged_and_advance_every_k_steps(
    target, drafter, replies, priority, steps
):
    prompts = [prompt_of(100 + index) for index in range(3)]
    alone = [drafter.tokens(prompt, 60) for prompt in prompts]
    drafter.retune(draft_priority=priority, max_draft_priority_steps=steps, take_turns=1)
    target.retune(mode="parallel", width=8)
    with Traffic(target, replies, streams=16) as traffic:
        traffic.await_drafts()
        before = drafter.status()["totals"]
        assert together(lambda prompt: drafter.tokens(prompt, 60), prompts) == alone
        after = drafter.status()["totals"]
        assert drafter.get("/health").ok
    assert after["steps"] > before["steps"]
    assert after["longest_burst"] <= steps and after["merged_steps"] == before["merged_steps"]
    if steps < 8:
        assert after["valve_openings"] > before["valve_openings"]
        assert after["longest_burst"] == steps


@pytest.mark.parametrize(("priority", "least"), [(1, 3), (0, 100)])
def test_drafts_are_mixed_into_the_users_batches_and_change_nothing(shared, drafter, priority, least):
    """With priority, a noisy machine may make mixing look slow."""
    drafter.retune(draft_priority=priority, max_draft_priority_steps=4)
    kinds = *KINDS[:3], BEAMS, *KINDS[3:]
    assert assert_sharing_changes_nothing(drafter, shared.link_port, kinds, longest_prompt=700) >= least
    assert drafter.status()["totals"]["longest_burst"] <= 4


def test_a_target_gains_from_mixed_batches(target, drafter, replies):
    prompts = [prompt_of(100 + index) for index in range(3)]
    alone = [drafter.tokens(prompt, 150) for prompt in prompts]
    target.retune(mode="ordinary", width=4)
    with Traffic(target, replies, streams=4) as traffic:
        traffic.await_drafts()
        merged = drafter.total("merged_steps")
        with target.accepting_drafts():
            assert together(lambda prompt: drafter.tokens(prompt, 150), prompts) == alone
    assert drafter.total("merged_steps") > merged


def test_draft_kv_gives_the_drafters_users_no_cache_hit(target, drafter):
    target.retune(mode="ordinary", width=4)
    secret, accepted = prompt_of(555, 200), target.total("accepted_tokens")
    target.tokens(secret, 60)
    assert target.total("accepted_tokens") > accepted
    hits = [drafter.generate(secret, 2)["meta_info"]["cached_tokens"] for _ in range(2)]
    assert hits[0] <= 1 and hits[1] >= 190


def test_a_later_question_reuses_draft_kv_of_its_own_salt_alone(plain, target, drafter):
    target.retune(mode="ordinary", width=4)
    document = prompt_of(556, 640)

    def reused(seed, salt):
        prompt, before = document + prompt_of(seed, 20), target.status()["totals"]
        tokens = drafter.total("reused_tokens")
        reply = target.generate(prompt, 80, {"cache_salt": salt})
        assert reply["output_ids"] == plain.tokens(prompt, 80)
        assert_whole(drafter)
        accepted, drafted = (target.total(n) - before[n] for n in ("accepted_tokens", "drafted_tokens"))
        # With wrong KV, drafts would pass only by chance.
        assert accepted > 0.15 * drafted > 0
        return drafter.total("reused_tokens") - tokens

    assert [reused(1, "a"), reused(2, "a"), reused(3, "b")] == [0, 640, 0]
    assert drafter.status()["idle_kv_tokens"] >= 2 * 640
    drafter.flush()
    assert drafter.status()["idle_kv_tokens"] == 0


def test_a_request_that_opts_out_sends_nothing_and_neither_does_a_health_probe(plain, target, drafter):
    target.retune(mode="ordinary", width=4)
    assert_whole(drafter)
    steps = drafter.total("steps")
    assert chat(target, "secrets", 50, extra_body={"custom_params": {"spectre": False}}) == chat(
        plain, "secrets", 50
    )
    undrafted = target.status()["without_drafts"]
    assert target.get("/health").ok and target.status()["without_drafts"] == undrafted
    assert drafter.total("steps") == steps
    assert target.status()["without_drafts"]["opted_out"] >= 1
    chat(target, "secrets", 50)
    assert drafter.total("steps") > steps


def test_compression_sends_a_fifth_and_changes_nothing(plain, target, drafter):
    target.retune(mode="ordinary", width=4, context_keep=0.2)
    drafter.flush()  # Another test's prompt may begin like this one.
    prompt, prefilled = prompt_of(8, 900), drafter.total("prefilled_tokens")
    assert target.tokens(prompt, 80) == plain.tokens(prompt, 80)
    assert 180 <= drafter.total("prefilled_tokens") - prefilled < 300


def test_a_client_that_hangs_up_frees_its_sequence(target, drafter):
    target.retune(mode="hybrid", width=4)
    chunks = stream(target, prompt_of(1), 1000)
    next(chunks)
    eventually(lambda: drafter.status()["sequences"] == 1)
    chunks.close()
    assert_whole(drafter)


def test_a_pause_that_retracts_frees_the_drafters_kv_at_once(plain, target, drafter):
    target.retune(mode="hybrid", width=4)
    chunks = stream(target, prompt_of(1), 600)
    next(chunks)
    eventually(lambda: drafter.status()["sequences"] == 1)
    assert target.post("/pause_generation", {"mode": "retract"}).ok
    try:
        eventually(lambda: drafter.status()["kv_tokens"] == 0, 10)
    finally:
        target.post("/continue_generation", {})
    assert list(chunks)[-1]["output_ids"] == plain.tokens(prompt_of(1), 600)


def test_branches_have_the_kv_of_their_own_path(shared, drafter):
    assert_branches_continue_as_the_drafter_would(drafter, shared.link_port, lengths=(5, 31, 70))
    assert_whole(drafter)


def test_what_drafts_evict_from_the_users_prefix_cache_is_counted(target, drafter):
    target.retune(mode="ordinary", width=4)
    drafter.flush()
    evicted = drafter.total("evicted_cache_tokens")
    target.tokens(prompt_of(1, 600), 30)
    assert drafter.total("evicted_cache_tokens") == evicted
    for seed in range(1000, 1016):
        drafter.tokens(prompt_of(seed, 500), 1)
    target.tokens(prompt_of(2, 600), 30)
    assert drafter.total("evicted_cache_tokens") - evicted >= 400
    eventually(lambda: "sglang:spectre_evicted_cache_tokens_total" in drafter.get("/metrics").text)


def test_penalties_cost_little_acceptance(target, drafter, models):
    target.retune(mode="serial", width=4)
    lengths = []
    for setting in ({}, {"presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 2}):
        replies = target.generate([prompt_of(seed) for seed in range(4)], 200, **setting)
        lengths.append(800 / sum(reply["meta_info"]["spec_verify_ct"] for reply in replies))
        assert replies[0]["output_ids"] == penalised_reply(models.target, prompt_of(0), 200, **setting)
    assert lengths[1] > 0.8 * lengths[0] > 1.5


def test_the_verdict_follows_the_traffic(target, drafter, capsys):
    def verdict():
        assert main(["status", target.url]) == 0
        return capsys.readouterr().out.splitlines()[1]

    assert target.get("/health").ok and "not measured" in verdict()
    target.tokens(prompt_of(1), 100, custom_params={"spectre": False})
    assert "not helping: undrafted: opted_out" in verdict() and "custom_params" in verdict()
    with target.accepting_drafts():
        target.tokens(prompt_of(1), 200)
    assert "is helping" in verdict()


def test_an_http_port_is_told_from_a_missing_drafter(shared, target, drafter):
    def state():
        (entry,) = [d for d in target.status()["drafters"] if d["address"].endswith(f":{shared.mock_port}")]
        return entry["state"]

    with ThreadingHTTPServer(("127.0.0.1", shared.mock_port), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            eventually(lambda: state() == "wrong port")
        finally:
            server.shutdown()
    assert "--spectre-zmq-port" in target.log.split("wrong port")[1].splitlines()[0]
    eventually(lambda: state() == "down")


def test_spectre_bench_measures_running_servers(plain, target, drafter, tmp_path):
    target.retune(mode="hybrid", width=4)
    servers = ["--base-url", target.url, "--baseline-url", plain.url, "--draft-url", drafter.url]
    load = ["--num-prompts", "4", "--max-tokens", "60", "--concurrency", "2", "--draft-qps", "4"]
    assert main(["bench", *servers, *load, "--output", str(tmp_path / "run.json")]) == 0
    ((*_, row),) = group_by_case(Results.load(tmp_path / "run.json").cells)
    assert row.matching_outputs() == (4, 4)
    assert row.mean("accepted_length") > 1 and row.mean("native_requests") > 0


def test_spectre_bench_replays_requests_against_the_same_target_opted_out(target, drafter, tmp_path):
    target.retune(mode="hybrid", width=4)
    turns = [{"role": role, "content": f"Words of the {role}"} for role in ("user", "assistant", "user")]
    bodies = [{"messages": turns, "max_completion_tokens": 40, "n": 2}, {"prompt": "Once", "max_tokens": 40}]
    (path := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    flags = ["--base-url", target.url, "--baseline-url", target.url, "--temperature", "0"]
    flags += ["--dataset", "openai", "--dataset-path", str(path), "--output", str(tmp_path / "run.json")]
    assert main(["bench", *flags]) == 0
    ((opted_out, row),) = group_by_case(Results.load(tmp_path / "run.json").cells)
    assert row.matching_outputs() == (2, 2) and row.mean("tokens") == 120
    assert row.mean("accepted_length") > opted_out.mean("accepted_length") == 1


def test_a_server_with_no_role_shows_no_trace_of_spectre(plain):
    assert "spectre" not in plain.get("/server_info").json()["internal_states"][0]
    assert "SPECTRE" not in plain.log
