"""`auto` against plain decoding on LongBench and MRCR.

Caches are kept, so a new prompt is prefilled by the drafter while it is by the target, as in service.
"""

import random
import re
import string
import sys
import textwrap
from collections import Counter

from benchmarks.experiment import PASSAGE_CHARS, Experiment, Inputs
from benchmarks.runner import main
from benchmarks.summary import PROMPT_TOKENS
from spectre.bench.compare import FEWEST_TRIALS
from spectre.bench.data import Request, Workload
from spectre.bench.data.workload import Messages, user_message
from spectre.bench.paired_runs import Cell

# A core prefills about 30 tokens a second, once for each system, so these lengths take most of the time.
CPU_PROMPTS, CPU_TOKENS, CPU_CONTEXT = 3, 32, 1024
CPU_MRCR_CONTEXT = (
    5120  # MRCR's shortest rows have over 4,096 tokens, and the CPU's KV pool holds about this.
)
NEEDLE_PAIRS, NEEDLE_CHARS, NEEDLE_TOKENS = 3, 850, 32
GPU_SIZES = ((8, 1), (128, 64))  # (prompts, concurrency)
GPU_TOKENS = 512
_ORDINALS = ("1st", "2nd", "3rd", "4th", "5th", "6th")


def _topic(text: str) -> str:
    return Counter(re.findall(r"[a-z]{6,}", text.lower()) or ["anything"]).most_common(1)[0][0]


def generated_mrcr(inputs: Inputs) -> Workload:
    """MRCR's task at a third of its least length: each request asks again for one reply of the same chat."""
    (passages,) = inputs.documents(1, 2 * NEEDLE_PAIRS * PASSAGE_CHARS)
    texts = [textwrap.shorten(passage, NEEDLE_CHARS, placeholder=".") for passage in passages]
    # Neighbouring passages mostly share an article, so each pair answers the same request.
    needles = [(_topic(" ".join(texts[n - n % 2 :][:2])), text) for n, text in enumerate(texts)]
    draws = random.Random(inputs.args.seed)
    draws.shuffle(needles)
    chat: Messages = []
    questions, asked = [], Counter[str]()
    for topic, text in needles:
        chat += [*user_message(f"write an article about {topic}"), {"role": "assistant", "content": text}]
        tag = "".join(draws.choices(string.ascii_letters + string.digits, k=10))
        questions.append(
            f"Prepend {tag} to the {_ORDINALS[asked[topic]]} (1 indexed) article about {topic}. "
            "Do not include any other text in your response."
        )
        asked[topic] += 1
    requests = [
        Request(f"needle-{number}", [*chat, *user_message(question)], inputs.token_count(NEEDLE_TOKENS))
        for number, question in enumerate(questions[: inputs.prompt_count(len(questions))])
    ]
    return Workload("mrcr, generated", requests, {}, 0)


def _cpu_workloads(inputs: Inputs) -> list[Workload]:
    names = ["longbench", *["longbench-v2"] * bool(inputs.args.full or inputs.path_of("longbench-v2"))]
    workloads = [inputs.long_workload(name, CPU_PROMPTS, CPU_TOKENS, CPU_CONTEXT) for name in names]
    if inputs.path_of("mrcr"):
        return [*workloads, inputs.long_workload("mrcr", 1, NEEDLE_TOKENS, CPU_MRCR_CONTEXT)]
    return [*workloads, generated_mrcr(inputs)]


def plan(inputs: Inputs) -> list[Cell]:
    if inputs.profile.on_gpu:
        cases = [
            (inputs.workload(name, prompts, GPU_TOKENS, concurrency), concurrency)
            for name in ("longbench", "longbench-v2", "mrcr")
            for prompts, concurrency in GPU_SIZES
        ]
    else:
        cases = [(workload, 1) for workload in _cpu_workloads(inputs)]
    return [cell for case in cases for cell in inputs.cells(["plain", "auto"], *case)]


EXPERIMENT = Experiment(
    "long_prompts",
    "How much faster is decoding after a long prompt?",
    plan,
    summary=[PROMPT_TOKENS],
    cpu_trials=FEWEST_TRIALS,
    keeps_caches=True,
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
