"""Draws a seeded sample from a stream of requests, holding no more than the sample."""

import heapq
import random
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from spectre.bench.data.workload import PromptLimit, Request, Skip, Workload, user_message

_OVER_CHARS = "longer than --max-prompt-chars"
_OVER_CONTEXT = "too long for the model's context"
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Prose runs at four or five characters a token. Text beyond this bound is never tokenized.
_MAX_CHARS_PER_TOKEN = 8
_SHORTEST_CUT_CHARS = 64  # A prompt cut to less has lost its question too.


class _Candidate(NamedTuple):
    """The rows with the highest draws are chosen. A row's draw depends only on seed and position."""

    draw: float
    position: int
    request: Request
    original_chars: int


@dataclass(frozen=True)
class Selection:
    count: int
    seed: int
    max_tokens: int | None
    max_prompt_chars: int | None
    fit: PromptLimit | None
    shortens: bool  # Whether an over-long prompt is cut in the middle, or else skipped.
    takes_first: bool = False  # in file order, in place of a sample

    def choose(self, name: str, rows: Iterable[Request | Skip]) -> Workload:
        draws = random.Random(self.seed)
        chosen: list[_Candidate] = []
        skipped: Counter[str] = Counter()
        unfit_draws: list[float] = []
        usable = 0
        for position, row in enumerate(rows, 1):
            draw = -position if self.takes_first else draws.random()
            if isinstance(row, Skip):
                skipped[row.reason] += 1
                continue
            limit = self.max_tokens or row.max_tokens
            row = replace(row, id=row.id or f"{name}-{position}", max_tokens=limit)
            most_chars, reason = self._most_chars(row)
            if _chars(row) > most_chars and not self.shortens:
                skipped[reason] += 1
                continue
            if len(chosen) == self.count and draw <= chosen[0].draw:
                usable += 1
                continue
            request = _replace_lone_surrogates(_cut_middle(row, most_chars))
            if not self._can_fit(request):
                unfit_draws.append(draw)
                continue
            usable += 1
            add = heapq.heappush if len(chosen) < self.count else heapq.heapreplace
            add(chosen, _Candidate(draw, position, request, _chars(row)))

        is_sample = usable > self.count
        # Most rows are never tokenized, so only those that the sample would have held are counted.
        if unfit := sum(not is_sample or draw > chosen[0].draw for draw in unfit_draws):
            skipped[_OVER_CONTEXT] += unfit
        if is_sample and self.takes_first:
            skipped["after the first --num-prompts"] = usable - self.count
        chosen.sort(key=lambda candidate: -candidate.draw if is_sample else candidate.position)
        # By tokens last, so that rows which drop out of the sample cost no tokenizing.
        requests = [self._cut_by_tokens(candidate.request) for candidate in chosen]
        shortened = sum(_chars(cut) < was.original_chars for cut, was in zip(requests, chosen, strict=True))
        return Workload(name, list(_with_unique_ids(requests)), dict(skipped), shortened)

    def _most_chars(self, request: Request) -> tuple[int, str]:
        """The tighter of the two limits that need no tokenizer, and its name."""
        in_context = max(self.fit.room(request), 0) * _MAX_CHARS_PER_TOKEN if self.fit else sys.maxsize
        return min((self.max_prompt_chars or sys.maxsize, _OVER_CHARS), (in_context, _OVER_CONTEXT))

    def _can_fit(self, request: Request) -> bool:
        least = _cut_middle(request, _SHORTEST_CUT_CHARS) if self.shortens else request
        fit = self.fit
        return not fit or (_chars(least) > 0 and fit.count_tokens(least.messages) <= fit.room(least))

    def _cut_by_tokens(self, request: Request) -> Request:
        """Cuts in proportion to the excess, so that a long prompt is tokenized only a few times."""
        while self.shortens and self.fit and (chars := _chars(request)) > _SHORTEST_CUT_CHARS:
            if (share := self.fit.room(request) / self.fit.count_tokens(request.messages)) >= 1:
                break
            # Aiming 0.5% low avoids a tail of one-token cuts.
            request = _cut_middle(request, max(int(chars * share * 0.995), _SHORTEST_CUT_CHARS))
        return request


def _chars(request: Request) -> int:
    return sum(len(message["content"]) for message in request.messages)


def _cut_middle(request: Request, chars: int) -> Request:
    """Keeps both ends of a one-message prompt, where the instruction and the question are."""
    if _chars(request) <= chars:
        return request
    text, head = request.messages[0]["content"], chars // 2
    return replace(request, messages=user_message(text[:head] + text[len(text) - (chars - head) :]))


def _replace_lone_surrogates(request: Request) -> Request:
    """Scraped chats hold halves of emoji, which neither UTF-8 nor a tokenizer can take."""
    messages = [{**m, "content": _LONE_SURROGATE.sub("\ufffd", m["content"])} for m in request.messages]
    return replace(request, id=_LONE_SURROGATE.sub("\ufffd", request.id), messages=messages)


def _with_unique_ids(requests: list[Request]) -> Iterator[Request]:
    """Merged files repeat them."""
    copies: Counter[str] = Counter()
    for request in requests:
        copies[request.id] += 1
        yield replace(request, id=f"{request.id}#{copies[request.id]}") if copies[request.id] > 1 else request
