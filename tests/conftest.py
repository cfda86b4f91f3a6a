"""The servers that most server tests share: plain decoding, a target, and a real drafter."""

import os
import secrets
from types import SimpleNamespace

import pytest

from rigs.link_proxy import LinkProxy
from rigs.servers import Sglang, free_port
from rigs.tiny_models import PARTLY_RIGHT_NOISE, build_tiny_model
from rigs.traffic import reference_replies
from spectre.host.release import VERSION
from tests.doubles.mock_drafter import MockDrafter

if VERSION != "0.5.23":  # A later server is retuned, slowed or paused only with an admin key.
    os.environ.setdefault("SGLANG_ADMIN_API_KEY", secrets.token_hex())

CONTEXT = 1024
FEATURES = (
    *("--chunked-prefill-size", 64, "--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"),
    *("--enable-custom-logit-processor", "--enable-cache-report"),
    *("--enable-return-hidden-states", "--enable-streaming-session"),
)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The target's embedding is padded and the drafter's is not, as in Qwen pairs."""
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        target=build_tiny_model(folder / "target", seed=1, context=CONTEXT, vocab_padding=64),
        draft=build_tiny_model(folder / "draft", seed=1, context=CONTEXT, noise=PARTLY_RIGHT_NOISE),
        logs=tmp_path_factory.mktemp("logs"),
    )


@pytest.fixture(scope="session")
def shared(models):
    """The target knows two drafters: a mock's port, and a proxy in front of the real one."""
    link_port, mock_port = free_port(), free_port()
    target_flags = ("--speculative-algorithm", "SPECTRE", "--enable-metrics", "--decode-log-interval", 8)
    draft_flags = ("--spectre-role", "draft", "--spectre-zmq-port", link_port, "--enable-metrics")
    with (
        LinkProxy(link_port) as proxy,
        Sglang("plain", models.target, models.logs, *FEATURES, "--enable-deterministic-inference") as plain,
        Sglang("drafter", models.draft, models.logs, *draft_flags, "--max-total-tokens", 8192) as drafter,
        Sglang(
            *("target", models.target, models.logs, *FEATURES, *target_flags),
            *("--spectre-drafters", f"127.0.0.1:{mock_port}", f"127.0.0.1:{proxy.port}"),
        ) as target,
    ):
        yield SimpleNamespace(
            plain=plain.ready(),
            drafter=drafter.ready(),
            target=target.ready(),
            proxy=proxy,
            link_port=link_port,
            mock_port=mock_port,
        )


@pytest.fixture(scope="session")
def plain(shared):
    return shared.plain


@pytest.fixture(scope="session")
def replies(plain):
    return reference_replies(plain, 48)


@pytest.fixture
def target(shared):
    shared.target.retune(mode="auto", width=8, context_keep=0, lookup=1)
    yield shared.target
    assert shared.target.total("internal_errors") == 0, shared.target.log[-4000:]


@pytest.fixture
def drafter(shared, target):
    """The real drafter, as the target's only one."""
    shared.proxy.heal()
    shared.drafter.retune(draft_priority=1, max_draft_priority_steps=0, take_turns=0)
    target.await_drafters(1)
    return shared.drafter


@pytest.fixture(scope="module")
def _mock_in_place(shared):
    shared.proxy.cut()
    shared.target.await_drafters(0)
    with MockDrafter(shared.mock_port) as mock:
        yield mock
    shared.target.await_drafters(0)
    shared.proxy.heal()


@pytest.fixture
def mock(_mock_in_place, target):
    """A mock as the target's only drafter. A module uses either this or `drafter`."""
    _mock_in_place.reset()
    target.await_drafters(1)
    return _mock_in_place
