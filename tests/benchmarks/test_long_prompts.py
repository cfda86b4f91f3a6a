import json
import re

import pytest

from benchmarks import long_prompts
from benchmarks.experiment import Inputs
from benchmarks.profiles import PROFILES
from benchmarks.runner import parse
from rigs.tiny_models import build_tiny_model


@pytest.fixture
def workloads(tmp_path):
    def article(topic):
        return " ".join(f"The {topic} of day {day}." for day in range(110))

    rows = {
        "spec-bench": [{"turns": [article(topic)]} for topic in ("harvest", "flooding", "harvest")],
        "longbench": [{"context": "x" * 9000, "input": f"Why {n}?", "dataset": "qasper"} for n in range(4)],
        "mrcr": [{"prompt": [{"role": "user", "content": "z" * size}]} for size in (9000, 4500)],
    }
    for name, lines in rows.items():
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    target = build_tiny_model(tmp_path / "target", seed=1)  # It merges no x or z, so each is a token.

    def plan(*names):
        flags = [f"--target={target}", *(f"--{name}={tmp_path / name}" for name in ("longbench", *names))]
        cells = long_prompts.plan(Inputs(parse([long_prompts.EXPERIMENT], flags), PROFILES["cpu"]))
        return {cell.workload.name: cell.workload.requests for cell in cells}

    return plan


def test_longbench_is_cut_to_the_context_and_keeps_its_question(workloads):
    prompts = [request.messages[0]["content"] for request in workloads("spec-bench")["longbench"]]
    assert len(set(prompts)) == 3
    assert all(900 < len(prompt) < 992 and re.search(r"Why \d\?$", prompt) for prompt in prompts)


def test_each_generated_question_names_another_reply_of_one_chat(workloads):
    requests = workloads("spec-bench")["mrcr, generated"]
    chat, named = requests[0].messages[:-1], set()
    for request in requests:
        assert request.messages[:-1] == chat
        number, topic = re.search(r"the (\d).* about (\w+)\.", request.messages[-1]["content"]).groups()
        asks = [
            index for index, turn in enumerate(chat) if turn["content"] == f"write an article about {topic}"
        ]
        assert len(asks) > 1 and topic in chat[asks[int(number) - 1] + 1]["content"]
        named.add(asks[int(number) - 1])
    assert len(named) == len(requests) == 6


def test_a_real_mrcr_row_is_sent_whole_if_it_fits(workloads):
    (request,) = workloads("mrcr")["mrcr"]
    assert request.messages[0]["content"] == "z" * 4500
