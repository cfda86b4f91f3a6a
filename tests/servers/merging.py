"""Draft rows in the forwards of the drafter's own users. Every kind of drafter shares these checks."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rigs.servers import assert_whole, eventually, together
from rigs.tiny_models import EOS_ID
from rigs.traffic import prompt_of
from tests.doubles.raw_target import RawTarget
from tests.graphs.checks import stream_mixed_traffic

DEPTH = 4
# Each is (request, sampling), and reads its logits in another way.
KINDS = (
    ({}, {}),
    ({"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [5, 9]}, {}),
    ({}, {"temperature": 0.7, "top_k": 1}),
    ({}, {"logit_bias": {"50": 4.0}}),
    ({}, {"regex": "[a-z]{200}"}),
)
# Stock SGLang answers these differently beside other users, so they get only drafts for company.
LONERS = (
    ({"return_logprob": True}, {"temperature": 0.7, "top_k": 1}),
    (
        {"return_logprob": True},
        {"frequency_penalty": 1.5, "presence_penalty": -0.5, "repetition_penalty": 1.3},
    ),
    ({}, {"logit_bias": {str(EOS_ID): 50.0}, "min_new_tokens": 20}),
)
# These need --page-size 1, and --enable-deterministic-inference.
BEAMS = ({}, {"beam_width": 3})
SEEDED = ({"return_logprob": True}, {"temperature": 1.0, "top_p": 0.9, "sampling_seed": 7})


@contextlib.contextmanager
def asking(port, sequences):
    """A target that never pauses, with branches and new prompts. Yields a growing list of (text, drafts)."""
    drafted, stopping = [], threading.Event()

    def run():
        with RawTarget(port) as target:
            texts = {}
            for turn in itertools.count():
                if stopping.is_set() and turn >= sequences:
                    return
                if turn < sequences or turn % 8 == 0:
                    # Over 40 tokens, it waits as a prompt. Then the oldest goes.
                    texts[turn] = prompt_of(400 + turn, 44 + turn % 5)
                    target.prefill(turn, texts[turn])
                closed = list(texts)[:-sequences]
                texts = {number: text for number, text in texts.items() if number not in closed}
                tested = prompt_of(turn, 2)
                entries = [[number, len(text), [], tested] for number, text in texts.items()]
                target.ask(entries, depth=DEPTH, rows=2 * len(entries), ahead=True, closed=closed)
                chains = set()
                for number, position, tokens in target.receive("reply")["drafts"]:
                    guess = tokens[:1] if number in chains else []
                    assert guess or len(tokens) == DEPTH
                    chains.add(number)
                    drafted.append(((texts[number] + tested)[:position] + guess, tokens[len(guess) :]))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            eventually(lambda: drafted or running.done(), 120)
            yield drafted
        finally:
            stopping.set()
        running.result()


def _scores(reply):
    meta = reply["meta_info"]
    nested = [*meta.get("output_top_logprobs", ()), *meta.get("output_token_ids_logprobs", ())]
    entries = itertools.chain(meta.get("output_token_logprobs", ()), *nested)
    return [number for logprob, token, _ in entries for number in (logprob, token)]


def assert_sharing_changes_nothing(drafter, port, kinds, longest_prompt=30):
    """Users get what they get with no target, and drafts are the model's own. Returns the merged steps."""

    def ask(index, pause=0.02):
        time.sleep(pause * index)
        request, sampling = every_kind[index]
        # Late and long, the last prompt is prefilled while the others decode.
        prompt = prompt_of(200 + index, longest_prompt if index == len(kinds) - 1 else 5 + 3 * index)
        return drafter.generate(prompt, 80 - 5 * index, request, **sampling)

    every_kind = *kinds, *LONERS
    alone = [ask(index, pause=0) for index in range(len(every_kind))]
    drafter.flush()
    merged = drafter.total("merged_steps")
    with asking(port, sequences=2) as drafted:
        shared = together(ask, range(len(kinds)))
        shared += [ask(index, pause=0) for index in range(len(kinds), len(every_kind))]
    merged = drafter.total("merged_steps") - merged
    for kind, got, expected in zip(every_kind, shared, alone, strict=True):
        assert got["output_ids"] == expected["output_ids"], kind
        assert _scores(got) == pytest.approx(_scores(expected), abs=1e-3), kind
    assert _scores(alone[1])
    texts, drafts = zip(*drafted[:: 1 + len(drafted) // 100], strict=True)
    for tokens, reply in zip(drafts, drafter.generate(list(texts), DEPTH, ignore_eos=True), strict=True):
        assert tokens == reply["output_ids"][: len(tokens)] != []
    assert_whole(drafter)
    return merged


def merge_in_graphs(drafter, port, judge, *, streams, sequences, tokens):
    """`judge` has the drafter's model, and allows for rounding. No forward may outgrow the graphs."""
    before = drafter.status()["totals"]
    with asking(port, sequences) as drafted:
        stream_mixed_traffic(drafter, judge, streams, tokens, seed=300)
    for text, drafts in drafted[:: 1 + len(drafted) // 100]:
        judge.check(text, drafts)
    after = drafter.status()["totals"]
    assert after["merged_steps"] - before["merged_steps"] >= tokens // 4
    assert after["eager_steps"] == before["eager_steps"]
    assert_whole(drafter)
