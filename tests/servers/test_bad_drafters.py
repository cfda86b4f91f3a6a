"""A target whose drafter lies, floods, goes quiet or cannot translate its tokenizer."""

import pytest

from rigs.servers import eventually
from rigs.traffic import Traffic, prompt_of
from spectre.cli import main
from tests.doubles.mock_drafter import frame

pytestmark = pytest.mark.server


def with_drafts(change):
    return lambda reply: [frame("reply", **reply | {"drafts": [change(*draft) for draft in reply["drafts"]]})]


COUNTED = {
    "truncated": lambda reply: [frame("reply", **reply)[:-2]],
    "unknown version": lambda reply: [b"\x07" + frame("reply", **reply)[1:]],
    "negative id": with_drafts(lambda number, at, tokens: [number, at, [-1] * len(tokens)]),
    "id past the embedding": with_drafts(lambda number, at, tokens: [number, at, [576] * len(tokens)]),
    "absurd length": with_drafts(lambda number, at, tokens: [number, at, tokens * 1000]),
    "absurd timing": lambda reply: [frame("reply", **reply | {"timings": [[1, 1, float("nan")]]})],
    "flood": lambda reply: [b"\x02junk"] * 300 + [frame("reply", **reply)],
}
PLAUSIBLE = {
    "too many drafts": with_drafts(lambda number, at, tokens: [number, at, (tokens * 16)[:16]]),
    "another sequence": with_drafts(lambda number, at, tokens: [number + 1, at, tokens]),
    "another position": with_drafts(lambda number, at, tokens: [number, at + 1, tokens]),
    "an earlier round": lambda reply: [frame("reply", **reply | {"round": reply["round"] - 1})],
    "twice": lambda reply: [frame("reply", **reply)] * 2,
}


@pytest.mark.parametrize("mode", ["hybrid", "auto"])
@pytest.mark.parametrize("lie", COUNTED | PLAUSIBLE)
def test_a_lying_drafter_changes_nothing(target, mock, replies, lie, mode):
    target.retune(mode=mode)
    for prompt, tokens in replies:
        mock.learn(prompt + tokens)
    # Deadlines are long until a drafter's speed is known.
    target.tokens(replies[0][0], 12)
    counted = target.total("bad_messages")
    mock.asks.clear()
    mock.tamper = (COUNTED | PLAUSIBLE)[lie]
    with Traffic(target, replies, streams=4) as traffic:
        traffic.advance(3)
        eventually(lambda: sum(ask["depth"] > 0 for ask in mock.asks) >= 3)
    if lie in COUNTED:
        assert target.total("bad_messages") > counted


def test_a_lost_handshake_only_delays_speculation(target, mock, replies):
    target.retune(mode="ordinary")
    for prompt, tokens in replies:
        mock.learn(prompt + tokens)
    target.tokens(replies[0][0], 12)
    mock.silent = True
    with Traffic(target, replies, streams=4) as traffic:
        eventually(lambda: target.status()["drafters"][0]["breaker_open"])
        mock.silent = False
        traffic.await_drafts()


def said(target, capsys):
    assert main(["status", target.url]) == 0
    return capsys.readouterr().out


def test_status_says_why_speculation_is_not_helping(plain, target, mock, capsys):
    prompt = prompt_of(1)
    mock.learn(prompt + plain.tokens(prompt, 400))
    target.tokens(prompt, 400)
    assert "Speculation is helping" in said(target, capsys)
    mock.wrong = True
    target.tokens(prompt, 400)
    target.retune(mode="auto")
    target.tokens(prompt, 100)
    assert "not helping: low acceptance" in said(target, capsys)
    mock.wrong, mock.delay = False, lambda: 0.15
    target.retune(mode="ordinary", width=2)
    target.tokens(prompt, 60)
    assert "not helping: drafter too slow" in said(target, capsys)


def test_a_reply_that_repeats_itself_is_drafted_from_its_own_text(plain, target, mock):
    mock.wrong = True
    # With three tokens to choose from, the reply is full of matches, both right and wrong.
    request = {"prompt": prompt_of(1), "count": 100, "logit_bias": dict.fromkeys(("70", "71", "72"), 40)}
    expected = plain.tokens(**request)

    def copied():
        before = target.status()["totals"]
        assert target.tokens(**request) == expected
        return [
            target.total(name) - before[name] for name in ("lookup_drafted_tokens", "lookup_accepted_tokens")
        ]

    with target.slowed():
        drafted, accepted = copied()
    assert drafted > accepted > 20
    target.retune(lookup=0)
    assert copied() == [0, 0]


def test_a_tokenizer_that_shares_too_little_is_refused_logged_once_and_sent_nothing(
    plain, target, mock, capsys
):
    mock.tokenizer = "f" * 16
    target.await_drafters(0)
    mock.asks.clear()
    assert target.tokens(prompt_of(1), 200) == plain.tokens(prompt_of(1), 200)
    assert "not helping: tokenizer mismatch" in said(target, capsys)
    assert target.get("/health").ok
    assert target.log.count("its tokenizer differs") == 1
    assert not mock.seen()


def test_status_names_a_server_without_a_role(plain, capsys):
    assert main(["status", plain.url]) == 1
    assert "has no SPECTRE role" in capsys.readouterr().err
