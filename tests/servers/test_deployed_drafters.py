"""Drafters with several ranks, with adapters and with replicas. Transformers decodes plainly for them."""

import contextlib
import functools
import re
import time
from types import SimpleNamespace

import pytest

from rigs.architectures import build_architecture
from rigs.servers import FORKING, LAUNCHER, Sglang, assert_whole, eventually, free_port, together
from rigs.tiny_adapters import build_adapter
from rigs.tiny_models import build_tiny_model
from rigs.traffic import Traffic, prompt_of
from spectre.cli import main
from tests.doubles import faulty_drafter_server as faults
from tests.doubles.penalised import penalised_reply
from tests.doubles.raw_target import (
    RawTarget,
    assert_branches_continue_as_the_drafter_would,
    assert_drafts_are_penalised,
)
from tests.doubles.replicas import free_ports
from tests.graphs.checks import Judge
from tests.graphs.controls import GRAPHS, Controls
from tests.servers.merging import KINDS, asking, assert_sharing_changes_nothing

pytestmark = pytest.mark.server


@functools.cache
def replies_of(model, count=24):
    prompts = [prompt_of(seed, 5 + 15 * seed) for seed in range(4)]
    return [(prompt, penalised_reply(model, prompt, count)) for prompt in prompts]


@contextlib.contextmanager
def started_targets(models, folder, *flags, **options):
    """The drafter's model is mostly right for the first, and unrelated to the second."""
    unrelated = build_tiny_model(folder / "unrelated", seed=2)
    flags = "--spectre-role=target", "--spectre-mode=ordinary", *flags
    with (
        Sglang("right", models.target, folder, *flags, module=FORKING, **options) as right,
        Sglang("wrong", unrelated, folder, *flags, module=FORKING, **options) as wrong,
    ):
        right.model, wrong.model = models.target, unrelated
        yield SimpleNamespace(right=right, wrong=wrong)


@pytest.fixture(scope="module")
def targets(models, tmp_path_factory):
    with started_targets(models, tmp_path_factory.mktemp("targets"), "--spectre-drafters=none") as started:
        yield started


def control(server, *flags):
    return main(["control", server.url, *flags])


def assert_exact(targets, drafters=1):
    for target, least, most in ((targets.right, 0.25, 1), (targets.wrong, 0, 0.1)):
        target.ready().await_drafters(drafters)
        prompts, expected = zip(*replies_of(target.model), strict=True)
        drafted, accepted = target.total("drafted_tokens"), target.accepted_from_drafters()
        deadline = time.monotonic() + 60
        while target.total("drafted_tokens") < drafted + 100:
            assert time.monotonic() < deadline, target.status()
            assert together(functools.partial(target.tokens, count=24), prompts) == list(expected)
        share = (target.accepted_from_drafters() - accepted) / (target.total("drafted_tokens") - drafted)
        assert least <= share <= most and target.total("internal_errors") == 0


def assert_serves(targets, drafter):
    address = f"127.0.0.1:{drafter.port}"
    for target in vars(targets).values():
        assert control(target.ready(), "--add-drafter", address) == 0
    try:
        assert_exact(targets)
    finally:
        for target in vars(targets).values():
            assert control(target, "--remove-drafter", address) == 0


@contextlib.contextmanager
def started_drafter(name, model, folder, *flags, module=FORKING, **options):
    port = free_port()
    link = "--spectre-role=draft", f"--spectre-zmq-port={port}"
    with Sglang(name, model, folder, *link, *flags, module=module, **options) as drafter:
        drafter.port = port
        yield drafter.ready()


class TestRanks:
    """Ranks that disagreed would hang, change tokens, or fail SGLang's checks of their pools."""

    @pytest.fixture(scope="class")
    @classmethod
    def drafter(cls, models, targets):
        flags = "--tp-size=2", "--sleep-on-idle", "--page-size=4", "--max-total-tokens=4096"
        flags += ("--chunked-prefill-size=64",)
        with started_drafter("ranks", models.draft, models.logs, *flags, module=faults.__name__) as drafter:
            yield drafter

    def test_targets_are_exact_beside_the_drafters_own_users(self, drafter, targets, models):
        with Traffic(drafter, replies_of(models.draft), 1):
            assert_serves(targets, drafter)
        assert_whole(drafter)

    def test_users_and_drafts_share_forwards(self, drafter):
        assert assert_sharing_changes_nothing(drafter, drafter.port, KINDS, longest_prompt=300) > 20

    def test_branches_and_penalties(self, drafter, models):
        drafter.flush()  # Branches evict nothing.
        assert_branches_continue_as_the_drafter_would(drafter, drafter.port, (9, 70))
        assert_drafts_are_penalised(drafter.port, models.draft)
        assert_whole(drafter)

    def test_flushes_orders_pauses_and_a_full_pool_reach_every_rank(self, drafter, models):
        prompt = prompt_of(7, 600)
        expected = penalised_reply(models.draft, prompt, 4)
        disturbances = (
            drafter.flush,
            lambda: (control(drafter, "--drain"), control(drafter, "--resume")),
            lambda: (drafter.post("/pause_generation", {}), drafter.post("/continue_generation", {})),
            lambda: together(lambda seed: drafter.tokens(prompt_of(seed, 800), 2), range(6)),
        )
        for disturb in disturbances:
            with RawTarget(drafter.port) as target:
                target.prefill(1, prompt)
                disturb()
                target.prefill(2, prompt[:300] + prompt_of(8, 9))
                target.ask([], closed=[1, 2])
                target.prefill(3, prompt)
                assert target.drafts_after(3, len(prompt), [], [], 4) == expected
            assert_whole(drafter)

    @pytest.mark.parametrize("users", [0, 2])
    def test_errors_are_contained(self, drafter, models, users):
        cases = (faults.IN_POLICY, 20), (1, faults.IN_RANKING + 1), (1, faults.ON_EVERY_RANK + 1)
        with Traffic(drafter, replies_of(models.draft, 200), users) if users else contextlib.nullcontext():
            for number, length in cases:
                errors = drafter.total("internal_errors")
                with RawTarget(drafter.port) as target:
                    target.prefill(0, prompt_of(number, length))
                    target.ask([[number, 0, prompt_of(number, 20), []]])
                    target.ask([[0, length, [], []]], depth=4)
                    eventually(lambda: drafter.total("internal_errors") > errors)  # noqa: B023
                with RawTarget(drafter.port) as target:
                    prompt, reply = replies_of(models.draft)[0]
                    assert target.drafts_after(1, 0, prompt, [], 8) == reply[:8]

    def test_a_forward_that_fails_on_one_rank_stops_the_server_and_does_not_hang_it(self, drafter):
        with RawTarget(drafter.port) as target:
            target.prefill(0, prompt_of(0, faults.ON_ONE_RANK + 1))
            target.ask([[0, faults.ON_ONE_RANK + 1, [], []]], depth=4)
            drafter.server.process.wait(60)
        assert "the drafter's ranks are out of step" in drafter.log


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3_next", "gemma4"])
def test_ranks_with_experts_and_recurrent_states_or_with_two_shapes_of_kv(tmp_path, name):
    model = build_architecture(tmp_path / name, name)
    judge, prompt = Judge(model, 1e-3), prompt_of(3, 30)
    with started_drafter(name, model, tmp_path, "--tp-size=2") as drafter:
        with asking(drafter.port, sequences=2) as drafted:
            judge.check(prompt, drafter.tokens(prompt, 30))
        for text, drafts in drafted[:40]:
            judge.check(text, drafts)
        assert_whole(drafter)


@pytest.mark.parametrize(
    "kind",
    ["default", "csgmv", *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in ("triton", "ranks"))],
    scope="class",
)
class TestAdapters:
    """There are two slots, so two adapters in a batch leave none for the base model."""

    @pytest.fixture(scope="class")
    @classmethod
    def drafter(cls, kind, models, targets, tmp_path_factory):
        folder, options = tmp_path_factory.mktemp("adapters"), {}
        built = {name: build_adapter(folder / name, models.draft, seed=ord(name), rank=16) for name in "abc"}
        flags = ["--max-loras-per-batch=2", "--lora-paths", *(f"{name}={built[name][0]}" for name in "ab")]
        if has_graphs := kind in ("csgmv", "triton"):
            flags += [*GRAPHS, f"--lora-backend={kind}"]
            options = Controls.create(folder / "controls").options
        flags += ["--tp-size=2"] * (kind == "ranks")
        with started_drafter("adapted", models.draft, folder, *flags, **options) as drafter:
            drafter.has_graphs, drafter.late = has_graphs, {"lora_name": "c", "lora_path": str(built["c"][0])}
            drafter.models = {None: models.draft} | {name: merged for name, (_, merged) in built.items()}
            yield drafter

    def test_users_keep_their_adapters_and_drafts_are_the_base_models(self, drafter, targets, models):
        prompt, count = prompt_of(1, 9), 8 if drafter.has_graphs else 60
        expected = {name: penalised_reply(model, prompt, count) for name, model in drafter.models.items()}
        assert len(set(map(tuple, expected.values()))) == 4

        def merged_steps(*names):
            before = drafter.total("merged_steps")
            replies = drafter.generate([prompt] * len(names), count, {"lora_path": list(names)})
            assert [reply["output_ids"] for reply in replies] == [expected[name] for name in names]
            return drafter.total("merged_steps") - before

        with asking(drafter.port, sequences=1) as drafted:
            assert merged_steps("a", None)
            merged_steps("a", "b")  # The base model loses its slot.
            assert merged_steps("a") and merged_steps("b")
            assert drafter.post("/load_lora_adapter", drafter.late).ok
            merged_steps("c", "a", "b", None)
            assert drafter.post("/unload_lora_adapter", {"lora_name": "a"}).ok
            assert merged_steps("c")
        judge = Judge(models.draft, 1e-3)
        for text, drafts in drafted:
            judge.check(text, drafts)
        if drafter.has_graphs:
            assert drafter.total("eager_steps") == 0
        else:  # Under Triton's interpreter every draft would be late.
            assert_serves(targets, drafter)
        assert_whole(drafter)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_every_replica_drafts_for_targets_that_name_one_address(models, tmp_path, capsys, ranks):
    """Over the default link, which only this user can reach."""
    port = free_ports(2)
    link, addresses = f"--spectre-zmq-port={port}", [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]
    flags = (
        "--spectre-role=draft",
        link,
        "--dp-size=2",
        f"--tp-size={ranks}",
        "--enable-metrics",
        "--sleep-on-idle",
    )
    with (
        Sglang("replicas", models.draft, tmp_path, *flags, module=LAUNCHER, insecure=False) as drafter,
        started_targets(models, tmp_path, link, "--sleep-on-idle", insecure=False) as targets,
    ):
        target = targets.right

        def states():
            return {each["address"]: each["state"] for each in target.status()["drafters"]}

        def rows():
            return [status["totals"]["drafted_tokens"] for status in drafter.statuses()]

        with Traffic(drafter.ready(), replies_of(models.draft), 1):
            assert_exact(targets, drafters=2)
        targets.wrong.kill()
        assert sorted(status["address"] for status in drafter.statuses()) == list(states()) == addresses
        assert all(rows()) and all(f"listens on {address} (this user" in drafter.log for address in addresses)
        time.sleep(2)
        series = re.findall(
            r'spectre_draft_rows_total\{.*dp_rank="(\d)".* [1-9]', drafter.get("/metrics").text
        )
        assert sorted(series) == ["0", "1"]

        with Traffic(target, replies_of(models.target), 4) as traffic:
            assert control(drafter, "--drain") == 0
            eventually(lambda: set(states().values()) == {"leaving"})
            assert control(drafter, "--resume") == 0
            target.await_drafters(2)
            assert control(target, "--remove-drafter", addresses[1]) == 1
            assert f"a replica of {addresses[0]}" in capsys.readouterr().err
            assert control(target, "--remove-drafter", addresses[0]) == 0
            assert states() == {}
            assert control(target, "--add-drafter", addresses[0]) == 0
            target.await_drafters(2)

            first = [process for process in drafter.schedulers() if "DP0" in " ".join(process.cmdline())]
            for process in first:
                process.suspend()
            eventually(lambda: states() == dict(zip(addresses, ("down", "up"), strict=True)))
            traffic.await_drafts()
            for process in first:
                process.resume()
            target.await_drafters(2)

            drafter.server.process.terminate()
            eventually(lambda: drafter.log.count("drafter is leaving") == 2)
            target.await_drafters(0)
            traffic.advance(4)
        assert "internal error" not in drafter.log + target.log
