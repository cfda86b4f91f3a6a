"""MRCR's task, on text that is at hand."""

import random
import re
import string
import textwrap
from collections import Counter

from benchmarks.experiment import PASSAGE_CHARS, Inputs
from spectre.bench.data import Request, Workload
from spectre.bench.data.workload import Messages, user_message

NEEDLE_PAIRS, NEEDLE_CHARS, NEEDLE_TOKENS = 3, 850, 32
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
        for number, question in enumerate(questions)
    ]
    return Workload("mrcr, generated", requests, {}, 0)
