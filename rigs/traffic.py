"""Streams that keep a target busy while a test breaks things, each checked against plain decoding."""

import itertools
import json
import random
import threading

from rigs.servers import eventually
from rigs.tiny_models import VOCAB_SIZE


def prompt_of(seed, length=12):
    draw = random.Random(seed)
    return [draw.randrange(3, VOCAB_SIZE) for _ in range(length)]


def stream(server, prompt, count, request=None, **sampling):
    """Yields the reply so far, chunk by chunk. Closing the generator hangs up."""
    sampling = {"temperature": 0, "max_new_tokens": count, **sampling}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, **(request or {})}
    with server.post("/generate", body, stream=True) as response:
        response.raise_for_status()
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


def reference_replies(plain, count, longest_prompt=60, longest_reply=64):
    draw = random.Random(count)
    prompts = [prompt_of(index, draw.randint(1, longest_prompt)) for index in range(count)]
    replies = plain.generate(prompts, longest_reply)
    return [
        (prompt, reply["output_ids"][: draw.randint(longest_reply // 4, longest_reply)])
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


class Traffic:
    """On leaving the block, no request may have failed or changed."""

    def __init__(self, server, replies, streams=32):
        self._server, self._replies = server, itertools.cycle(replies)
        self._stopping = False
        self.finished, self.problems = 0, []
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(streams)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.advance(1)
        return self

    def __exit__(self, error, *_):
        self._stopping = True
        for thread in self._threads:
            thread.join(120)
        if error is None:
            assert not any(thread.is_alive() for thread in self._threads), "a request hangs"
            assert not self.problems, self.problems[:3]

    def advance(self, requests=32):
        goal = self.finished + requests
        eventually(lambda: self.finished >= goal or self.problems, 120)

    def await_drafts(self):
        accepted = self._server.accepted_from_drafters()
        eventually(lambda: self._server.accepted_from_drafters() > accepted + 50 or self.problems, 90)

    def _run(self):
        while not self._stopping and not self.problems:
            prompt, expected = next(self._replies)
            try:
                *_, last = stream(self._server, prompt, len(expected))
                if last["output_ids"] != expected:
                    self.problems.append((prompt, expected, last))
            except Exception as error:
                self.problems.append(error)
            self.finished += 1
