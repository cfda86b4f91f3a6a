"""Draws a seeded sample from a stream of requests, holding no more than the sample."""

import heapq
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from spectre.bench.data.fitting import ContextFitter, cut_middle, prompt_chars
from spectre.bench.data.workload import PromptLimit, Request, Skip, Workload

_OVER_CHARS = "longer than --max-prompt-chars"
_OVER_CONTEXT = "too long for the model's context"
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, order=True)
class _Candidate:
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
            row = replace(
                row, id=row.id or f"{name}-{position}", max_tokens=self.max_tokens or row.max_tokens
            )
            if reason := self._reason_by_chars(row):
                skipped[reason] += 1
                continue
            if len(chosen) == self.count and draw <= chosen[0].draw:
                usable += 1
                continue
            request = _replace_lone_surrogates(self._cut_by_chars(row))
            if not self._can_fit(request):
                unfit_draws.append(draw)
                continue
            usable += 1
            add = heapq.heappush if len(chosen) < self.count else heapq.heapreplace
            add(chosen, _Candidate(draw, position, request, prompt_chars(row)))

        is_sample = usable > self.count
        # Most rows are never tokenized, so only those that the sample would have held are counted.
        if unfit := sum(not is_sample or draw > chosen[0].draw for draw in unfit_draws):
            skipped[_OVER_CONTEXT] += unfit
        if is_sample and self.takes_first:
            skipped["after the first --num-prompts"] = usable - self.count
        chosen.sort(key=lambda candidate: -candidate.draw if is_sample else candidate.position)
        requests, shortened = self._finish(chosen)
        return Workload(name, _with_unique_ids(requests), dict(skipped), shortened)

    def _reason_by_chars(self, request: Request) -> str | None:
        if self.shortens:
            return None
        chars = prompt_chars(request)
        if self.max_prompt_chars is not None and chars > self.max_prompt_chars:
            return _OVER_CHARS
        if self.fit is not None and chars > ContextFitter(self.fit).char_bound(request):
            return _OVER_CONTEXT
        return None

    def _cut_by_chars(self, request: Request) -> Request:
        if self.shortens and self.max_prompt_chars is not None:
            request = cut_middle(request, self.max_prompt_chars)
        if self.shortens and self.fit is not None:
            request = cut_middle(request, ContextFitter(self.fit).char_bound(request))
        return request

    def _can_fit(self, request: Request) -> bool:
        if self.fit is None:
            return True
        fitter = ContextFitter(self.fit)
        if self.shortens:
            return prompt_chars(request) > 0 and fitter.can_shorten_to_fit(request)
        return fitter.fits(request)

    def _finish(self, chosen: list[_Candidate]) -> tuple[list[Request], int]:
        """Shortens by tokens last, so that rows which drop out of the sample cost no tokenizing."""
        requests = [candidate.request for candidate in chosen]
        if self.shortens and self.fit is not None:
            requests = [ContextFitter(self.fit).shorten(request) for request in requests]
        pairs = zip(requests, chosen, strict=True)
        return requests, sum(prompt_chars(request) < candidate.original_chars for request, candidate in pairs)


def _replace_lone_surrogates(request: Request) -> Request:
    """Scraped chats hold halves of emoji, which neither UTF-8 nor a tokenizer can take."""
    messages = [{**m, "content": _LONE_SURROGATE.sub("\ufffd", m["content"])} for m in request.messages]
    return replace(request, id=_LONE_SURROGATE.sub("\ufffd", request.id), messages=messages)


def _with_unique_ids(requests: list[Request]) -> list[Request]:
    """Results are matched across systems by id, and merged files repeat ids."""
    unique: dict[str, Request] = {}
    copies: Counter[str] = Counter()
    for request in requests:
        identifier = request.id
        while identifier in unique:
            copies[request.id] += 1
            identifier = f"{request.id}#{copies[request.id] + 1}"
        unique[identifier] = replace(request, id=identifier)
    return list(unique.values())
