"""Requests with images, on a target and on a drafter with default flags, against Transformers."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer

from rigs.architectures import VISION_TOKENS, build_architecture
from rigs.servers import FORKING, Sglang, assert_whole, free_port, together
from rigs.tiny_models import VOCAB_SIZE
from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.raw_target import assert_branches_continue_as_the_drafter_would

pytestmark = pytest.mark.server

QUESTION = f"What is {''.join(VISION_TOKENS[:3])} a picture of?"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, port, mock_port = tmp_path_factory.mktemp("images"), free_port(), free_port()
    vision = build_architecture(folder / "vision", "qwen3_vl")
    noisy = build_architecture(folder / "noisy", "qwen3_vl", noise=0.04)
    listening = ("--spectre-role=draft", f"--spectre-zmq-port={port}")
    drafters = ("--spectre-drafters", f"127.0.0.1:{mock_port}", f"127.0.0.1:{port}")
    with (
        Sglang("drafter", noisy, folder, *listening, module=FORKING) as drafter,
        Sglang("target", vision, folder, "--spectre-role=target", *drafters, module=FORKING) as target,
    ):
        yield SimpleNamespace(
            drafter=SimpleNamespace(server=drafter.ready(), port=port),
            target=target.ready(),
            model=vision,
            mock_port=mock_port,
        )


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), dtype=np.uint8))


def ask_about(server, image, count):
    file = io.BytesIO()
    image.save(file, "PNG")
    body = {
        "text": QUESTION,
        "image_data": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
    }
    reply = server.post("/generate", body | {"sampling_params": {"temperature": 0, "max_new_tokens": count}})
    assert reply.ok, reply.text
    return reply.json()["output_ids"]


def expected_about(folder, image, count):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    inputs = AutoProcessor.from_pretrained(folder)(text=[QUESTION], images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, -count:].tolist()


def test_a_multimodal_drafter_drafts_beside_its_own_users_images(servers):
    drafter, target, prompts = servers.drafter.server, servers.target, [prompt_of(seed) for seed in range(3)]
    assert_branches_continue_as_the_drafter_would(drafter, servers.drafter.port, (9, 40))
    target.retune(mode="ordinary", width=4)
    target.await_drafters(1)
    own, merged = ask_about(drafter, picture(1), 300), drafter.total("merged_steps")
    plain = target.generate(prompts, 200, custom_params={"spectre": False})
    jobs = (lambda: ask_about(drafter, picture(1), 300), lambda: target.generate(prompts, 200))
    with target.accepting_drafts():
        shared, drafted = together(lambda job: job(), jobs)
    assert [reply["output_ids"] for reply in drafted] == [reply["output_ids"] for reply in plain]
    assert shared == own and drafter.total("merged_steps") > merged
    assert_whole(drafter)


def test_a_request_with_an_image_gets_drafts_and_only_its_text_is_sent(servers):
    target = servers.target
    expected = [expected_about(servers.model, picture(seed), 40) for seed in (1, 2)]
    assert expected[0] != expected[1]
    target.retune(mode="ordinary", width=4)
    assert ask_about(target, picture(1), 40) == expected[0]
    servers.drafter.server.kill()
    target.await_drafters(0)
    with MockDrafter(servers.mock_port, VOCAB_SIZE + len(VISION_TOKENS)) as mock:
        mock.learn(expected[1])
        mock.error_rate = 0.2
        target.await_drafters(1)
        with target.accepting_drafts():
            assert ask_about(target, picture(2), 40) == expected[1]
        sent = mock.seen()
    tokenizer = Tokenizer.from_file(str(servers.model / "tokenizer.json"))
    text = tokenizer.encode(QUESTION.replace(VISION_TOKENS[1], "")).ids
    assert sent[: len(text)] == text
