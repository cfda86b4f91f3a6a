"""Half-precision checkpoints and inputs on the CPU platform, in float32, in bfloat16 and with FP8 KV."""

import pytest
import torch

from rigs.architectures import ARCHITECTURES, build_architecture
from rigs.servers import FORKING, Sglang, free_port, together
from rigs.tiny_models import build_tiny_model
from rigs.traffic import prompt_of
from spectre.host.release import VERSION
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.checks import Judge

pytestmark = pytest.mark.server

# Logits spread by about 5, so a wrong token falls short by 10 or more.
SLACK = {"auto": 1e-3, "bfloat16": 1.5, "fp8_e4m3": 4}
# A later SGLang refuses embeddings on any server that speculates.
TAKE_EMBEDDINGS = ("llama", "gpt_oss", "gemma3_text") if VERSION == "0.5.23" else ()
# Rounding may send a token to another expert than the judge's, and then no slack tells right from wrong.
EVERY_EXPERT = {name: {"num_experts_per_tok": 4} for name in ("gpt_oss", "qwen3_next", "qwen3_moe")}
EVERY_EXPERT["deepseek_v3"] = {"num_experts_per_tok": 8, "topk_group": 2}
ALWAYS = ("llama-auto", "gpt_oss-bfloat16")
SETUPS = [f"{name}-{dtype}" for name in ("llama", *ARCHITECTURES) for dtype in ("auto", "bfloat16")]
SETUPS += ["llama-fp8_e4m3", "deepseek_v3-fp8_e4m3"]


@pytest.mark.parametrize(
    "setup", [pytest.param(s, marks=[] if s in ALWAYS else pytest.mark.exhaustive) for s in SETUPS]
)
def test_a_target_verifies_drafts_and_takes_embeddings(setup, tmp_path):
    (name, dtype), port = setup.split("-"), free_port()
    if name == "llama":
        model = build_tiny_model(tmp_path, seed=1)
    else:
        model = build_architecture(tmp_path, name, **EVERY_EXPERT.get(name, {}) if dtype != "auto" else {})
    flags = ("--spectre-role=target", "--spectre-mode=ordinary", f"--spectre-zmq-port={port}")
    flags += (f"--kv-cache-dtype={dtype}" if "fp8" in dtype else f"--dtype={dtype}", "--disable-radix-cache")
    with MockDrafter(port) as mock, Sglang("target", model, tmp_path, *flags, module=FORKING) as target:
        judge, prompts = Judge(model, SLACK[dtype]), [prompt_of(seed, 3 + 35 * seed) for seed in range(3)]
        target.ready().await_drafters(1)
        for prompt in prompts:
            mock.learn(prompt + target.tokens(prompt, 16, custom_params={"spectre": False}))
        with target.accepting_drafts():
            replies = together(lambda prompt: target.tokens(prompt, 16), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            judge.check(prompt, reply)
        if name in TAKE_EMBEDDINGS:
            embeddings = judge.model.get_input_embeddings()(torch.tensor(prompts[1])).tolist()
            judge.check(prompts[1], target.generate(None, 8, {"input_embeds": embeddings})["output_ids"])
        assert target.total("internal_errors") == 0 and target.status()["self_check"] == "passed"
