"""Reasoning, text and a tool call, accepted in long runs and streamed over each route that parses them."""

import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from rigs.servers import FORKING, Sglang, free_port
from rigs.tiny_models import EOS_ID, VOCAB_SIZE, build_tiny_model
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.routes import BODIES

pytestmark = pytest.mark.server
REASONING, TEXT = ["Tides", " turn."], ["Do not", " sail", " yet."]
CALL = ["<tool_call>", '\n{"name"', ': "tide",', ' "arguments": {"port"', ': "Leith"}', "}\n", "</tool_call>"]
PIECES = ["<think>", *REASONING, "</think>", *TEXT, *CALL]


def build_reciting_model(folder):
    """Each piece is a token, and the model knows only which token follows which."""
    build_tiny_model(folder, seed=1, vocab_padding=len(PIECES))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(folder / "tokenizer.json"))
    chain = [*tokenizer.encode("\n").ids, *map(tokenizer.token_to_id, PIECES), EOS_ID]
    weights = {
        name: np.full_like(w, "norm" in name) for name, w in load_file(folder / "model.safetensors").items()
    }
    for axis, (token, following) in enumerate(itertools.pairwise(chain)):
        weights["model.embed_tokens.weight"][token, axis] = weights["lm_head.weight"][following, axis] = 1
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return chain


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("reciting"), free_port()
    flags = "--spectre-role=target", f"--spectre-zmq-port={port}", "--spectre-no-self-check"
    flags += "--tool-call-parser=qwen", "--reasoning-parser=qwen3", "--served-model-name=any"
    flags += ("--decode-log-interval=1",)  # Some reports then cover only a round that delivered nothing.
    chain = build_reciting_model(folder)
    with (
        MockDrafter(port, VOCAB_SIZE + len(PIECES)) as mock,
        Sglang("reciting", folder, folder, *flags, module=FORKING) as server,
    ):
        mock.learn(chain)
        server.ready().await_drafters(1)
        yield server


def parts_of(event):
    """What an event of any route adds to the reasoning, the text and the arguments."""
    if "choices" in event:
        delta = event["choices"][0]["delta"]
        arguments = "".join(call["function"]["arguments"] or "" for call in delta.get("tool_calls") or ())
        return delta.get("reasoning_content"), delta.get("content"), arguments
    if isinstance(delta := event.get("delta"), dict):
        return delta.get("thinking"), delta.get("text"), delta.get("partial_json")
    kinds = "reasoning_text", "output_text", "function_call_arguments"
    return [delta if event["type"] == f"response.{kind}.delta" else None for kind in kinds]


@pytest.mark.parametrize("route", BODIES)
def test_parsers_get_a_token_at_a_time_and_lose_no_text(reciting, route):
    for width in (3, 5, 8):
        reciting.retune(mode="ordinary", width=width)
        with reciting.accepting_drafts():
            lines = [reciting.post(route, BODIES[route]).text.splitlines() for _ in range(3)][-1]
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        reasoning, text, arguments = (
            list(filter(None, part)) for part in zip(*map(parts_of, events), strict=True)
        )
        assert (reasoning, text) == (REASONING, TEXT)
        assert json.loads("".join(arguments)) == {"port": "Leith"}
