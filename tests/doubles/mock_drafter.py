"""A drafter that knows the answers, written from docs/protocol.md on pyzmq and plain msgpack."""

import random
import threading
import time

import zmq
from msgspec import msgpack

from rigs.tiny_models import VOCAB_SIZE

_CONTEXTS = (48, 8, 3, 2, 1)


def frame(kind, **fields):
    return b"\x02" + msgpack.encode({"type": kind, **fields})


class MockDrafter:
    """Continues whatever it has `learn`ed. A `wrong` one proposes anything but that."""

    def __init__(self, port, vocab_size=VOCAB_SIZE):
        self._usual_vocab_size = vocab_size
        self.reset()
        self.sequences = {}
        self._socket = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.bind(f"tcp://127.0.0.1:{port}")
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def reset(self):
        self.vocab_size = self._usual_vocab_size
        self.wrong = False
        self.silent = False
        self.error_rate = 0.0
        self.delay = lambda: 0.0
        self.tokenizer = None
        self.tamper = lambda reply: [frame("reply", **reply)]
        self.asks = []
        self._next = {}
        self._random = random.Random(0)

    def learn(self, tokens):
        for index, token in enumerate(tokens):
            for size in _CONTEXTS:
                if size <= index:
                    self._next.setdefault(tuple(tokens[index - size : index]), token)

    def reset_script(self, tokens):
        self._next = {}
        self.learn(tokens)

    def seen(self):
        return [
            token for ask in self.asks for _, _, delta, tested in ask["entries"] for token in delta + tested
        ]

    def close(self):
        self._closed = True
        self._thread.join()
        self._socket.close(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _serve(self):
        while not self._closed:
            if self._socket.poll(20):
                peer, payload = self._socket.recv_multipart()
                for answer in [] if self.silent else self._answer(peer, msgpack.decode(payload[1:])):
                    self._socket.send_multipart([peer, answer])

    def _answer(self, peer, message):
        held = self.sequences.setdefault(peer, {})
        if message["type"] == "hello":
            for number in held.keys() - message["sequences"]:
                del held[number]
            tokenizer = self.tokenizer or message["tokenizer"]
            welcome = {"tokenizer": tokenizer, "vocab_size": self.vocab_size, "max_length": 2**21}
            return [frame("welcome", **welcome)]
        message = {"depth": 0, "closed": [], "scopes": [], "sampling": [], "lengths": []} | message
        self.asks.append(message)
        for number in message["closed"]:
            held.pop(number, None)
        drafts, ready, missing = [], [], []
        for number, start, delta, tested in message["entries"]:
            tokens = held.setdefault(number, [])
            if start > len(tokens):
                missing.append([number, len(tokens)])
                continue
            if not tokens:
                ready.append(number)
            tokens[start:] = delta
            chain = self._continue(tokens[-_CONTEXTS[0] :] + tested, message["depth"])
            drafts.append([number, len(tokens) + len(tested), chain])
        answers = [frame("notice", ready=ready, missing=missing)] if ready or missing else []
        if message["depth"]:
            time.sleep(self.delay())
            answers += self.tamper({"round": message["round"], "drafts": drafts, "timings": [[1, 1, 1e-4]]})
        return answers

    def _continue(self, context, depth):
        chain = []
        for _ in range(depth):
            guesses = (self._next.get(tuple(context[-size:])) for size in _CONTEXTS)
            token = next((guess for guess in guesses if guess is not None), 5)
            context.append(token)
            spoiled = self.wrong or self._random.random() < self.error_rate
            chain.append((token + 1) % VOCAB_SIZE if spoiled else token)
        return chain
