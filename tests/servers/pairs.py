"""A target and a drafter of one architecture, with a mock drafter too, and Transformers as the judge."""

import contextlib
from types import SimpleNamespace

from rigs.architectures import build_architecture
from rigs.link_proxy import LinkProxy
from rigs.servers import FORKING, Sglang, assert_whole, free_port, together
from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.checks import Judge
from tests.graphs.controls import GRAPHS, Controls

OPT_OUT = {"custom_params": {"spectre": False}}
# (mode, width, the mock's error rate): a right, a partly right and a wrong drafter
DRAFTERS = [("ordinary", 8, 0), ("parallel", 4, 0.3), ("hybrid", 4, 1)]


@contextlib.contextmanager
def started_pair(folder, name, has_graphs, *flags, target_env=None, target_flags=()):
    """The target begins with only the mock. Without graphs, no flag is needed to start."""

    def start(role, *more, noise=0.0, env=None):
        model = build_architecture(folder / f"{name}-{role}", name, noise=noise)
        options = {"env": env, "module": FORKING}
        if has_graphs:
            more, options = more + GRAPHS, Controls.create(model / "controls").options
        server = Sglang(model.name, model, folder, f"--spectre-role={role}", *flags, *more, **options)
        return SimpleNamespace(server=stack.enter_context(server), model=model)

    with contextlib.ExitStack() as stack:
        mock_port, port = free_port(), free_port()
        mock, proxy = stack.enter_context(MockDrafter(mock_port)), stack.enter_context(LinkProxy(port))
        proxy.cut()
        drafters = f"--spectre-drafters=127.0.0.1:{mock_port},127.0.0.1:{proxy.port}"
        target = start("target", drafters, "--speculative-num-draft-tokens=8", *target_flags, env=target_env)
        drafter = start("draft", f"--spectre-zmq-port={port}", noise=0.03)
        target.mock, target.proxy, drafter.port = mock, proxy, port
        for side in (target, drafter):
            side.judge = Judge(side.model, 1e-3, is_triton=has_graphs)
        target.server.ready()
        drafter.server.ready()
        yield SimpleNamespace(target=target, drafter=drafter, has_graphs=has_graphs)


def fresh_target(pair):
    """For a fixture."""
    target = pair.target
    target.mock.reset()
    target.server.retune(mode="ordinary", width=4)
    target.server.await_drafters(1)
    yield target
    for status in target.server.statuses():
        assert status["totals"]["internal_errors"] == 0 and status["self_check"] == "passed"
        assert not pair.has_graphs or (status["replays"] and not status["eager_rounds"])


def fresh_drafter(pair):
    server = pair.drafter.server
    yield pair.drafter
    assert_whole(server)
    assert not pair.has_graphs or (server.total("steps") and not server.total("eager_steps"))


def teach(target, prompt, count):
    """The reply without drafts, which Transformers confirms."""
    reply = target.server.tokens(prompt, count, **OPT_OUT)
    target.judge.check(prompt, reply)
    target.mock.learn(prompt + reply)
    return reply


def assert_exact_with_each_mock(target):
    server, prompts = target.server, [prompt_of(seed, 3 + 30 * seed) for seed in range(3)]
    expected = [teach(target, prompt, 24) for prompt in prompts]
    for mode, width, error_rate in DRAFTERS:
        target.mock.error_rate, target.mock.wrong = error_rate, error_rate == 1
        server.retune(mode=mode, width=width)
        drafted = server.total("drafted_tokens")
        with server.accepting_drafts() if error_rate < 1 else contextlib.nullcontext():
            assert together(lambda prompt: server.tokens(prompt, 24), prompts) == expected
        assert server.total("drafted_tokens") > drafted


def assert_exact_with_the_real_drafter(target, modes):
    """The mock is refused from here on."""
    server, prompts = target.server, [prompt_of(seed, 5 + 20 * seed) for seed in range(3)]
    target.mock.tokenizer = "0" * 16
    server.await_drafters(0)
    target.proxy.heal()
    server.await_drafters(1)
    for mode in modes:
        server.retune(mode=mode, width=4)
        with server.accepting_drafts():
            replies = together(lambda prompt: server.tokens(prompt, 30), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            target.judge.check(prompt, reply)
