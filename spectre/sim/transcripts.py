"""Replays real replies with their text, so that lookup finds in them what it would on a server."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from spectre.sim.script import TOP


@dataclass(frozen=True)
class Transcript:
    """A target's reply and, for each of its tokens, the drafter's TOP guesses at it, in the target's ids."""

    prompt: list[int]
    reply: list[int]
    guesses: list[list[int]]
    chances: list[list[float]]

    @property
    def ranks(self) -> list[int]:
        """Of each token among its guesses, or TOP."""
        pairs = zip(self.reply, self.guesses, strict=True)
        return [guesses.index(token) if token in guesses else TOP for token, guesses in pairs]


class Transcripts:
    """A script. Each transcript has ids of its own, so a token tells which of them a sequence replays.

    Its positions must be the transcript's, so no prompt may be cut on the way to the drafter.
    """

    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        alphabets = [_alphabet(transcript) for transcript in transcripts]
        # After each alphabet come TOP ids that are never right.
        self._span = max(map(len, alphabets)) + TOP
        self.vocab_size = self._span * len(transcripts)
        self.renamed = [
            _renamed(transcript, {token: index * self._span + place for place, token in enumerate(alphabet)})
            for index, (transcript, alphabet) in enumerate(zip(transcripts, alphabets, strict=True))
        ]
        self._texts = [transcript.prompt + transcript.reply for transcript in self.renamed]

    def index_of(self, token: int) -> int:
        return token // self._span

    def next_token(self, token: int, position: int) -> int:
        return self._texts[self.index_of(token)][position + 1]

    def guesses(self, token: int, position: int, top: int) -> tuple[list[int], list[float]]:
        """Off the recorded text they are wrong, and as confident as on it."""
        index = self.index_of(token)
        transcript, text = self.renamed[index], self._texts[index]
        step = position + 1 - len(transcript.prompt)
        if 0 <= step < len(transcript.reply) and text[position] == token:
            return transcript.guesses[step][:top], transcript.chances[step][:top]
        wrong = (index + 1) * self._span - TOP
        return list(range(wrong, wrong + top)), transcript.chances[step % len(transcript.reply)][:top]


def _alphabet(transcript: Transcript) -> list[int]:
    return sorted(set(transcript.prompt).union(transcript.reply, *transcript.guesses))


def _renamed(transcript: Transcript, names: dict[int, int]) -> Transcript:
    parts = transcript.prompt, transcript.reply, *transcript.guesses
    prompt, reply, *guesses = ([names[token] for token in part] for part in parts)
    return Transcript(prompt, reply, guesses, transcript.chances)
