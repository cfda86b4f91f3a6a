"""The loads of the emulated card, and the stretch of each that is timed. The simulator times the same one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.simulation.traces import WITH_LOOKUP, Trace

SHORTEST_PROMPT = 256
_RESERVE = 32  # Tokens of KV that a request holds beyond its text.
DOCUMENTS = "documents" + WITH_LOOKUP
_NAMES = {"sharegpt": "chat", DOCUMENTS: "documents", "mrcr" + WITH_LOOKUP: "MRCR"}
_NAMES |= {"documents": "documents, no lookup", "mrcr": "MRCR, no lookup"}


@dataclass(frozen=True)
class Load:
    users: int
    context: int = SHORTEST_PROMPT
    temperature: float = 0.0
    delay_ms: float = 0.0
    draft_qps: float = 0.0
    dataset: str = "gsm8k"
    targets: int = 1  # on the one drafter, each with so many users
    card: str = ""  # in place of the run's own

    def __str__(self) -> str:
        parts = (
            self.targets > 1 and f"{self.targets} targets",
            f"{self.users} user{'s' * (self.users > 1)}{' each' * (self.targets > 1)}",
            self.card and f"`{self.card}`",
            self.context != SHORTEST_PROMPT and f"context {self.context:,}",
            _NAMES.get(self.dataset),
            self.temperature and f"temperature {self.temperature:g}",
            self.delay_ms and f"{self.delay_ms:g} ms link",
            self.draft_qps and f"drafter at {self.draft_qps:g} QPS",
        )
        return ", ".join(part for part in parts if part and isinstance(part, str))


# These get half as many trials.
SECONDARY = (
    Load(64, 32768, dataset="mrcr" + WITH_LOOKUP),
    *(Load(64, context, dataset="documents") for context in (8192, 32768)),
    *(Load(users, delay_ms=2.0) for users in (1, 16, 64)),
    *(Load(users, card="8xh200") for users in (1, 16, 64, 128)),
    Load(16, targets=4),
)
TABLE = (
    *(Load(users) for users in (1, 16, 64, 128)),
    *(Load(64, context, dataset=DOCUMENTS) for context in (8192, 32768)),
    *(Load(users, temperature=1.0, dataset="sharegpt") for users in (1, 16, 64)),
    Load(16, draft_qps=8.0),
    *SECONDARY,
)


@dataclass(frozen=True)
class Run:
    """Once each request has `warm_up` tokens on average, the batch's next `tokens` are timed."""

    load: Load
    batch: int  # the requests that fit. The other users would wait.
    prompt: int
    warm_up: int
    tokens: int

    @classmethod
    def of(cls, load: Load, kv_tokens: int, warm_up: int, each: int) -> Run:
        """The tokens are whole cycles of the trace, so that every run meets the same drafts."""
        trace_steps = len(Trace.load(load.dataset, load.temperature).ranks)
        for batch in range(load.users, 0, -1):
            tokens = -(-each * batch // trace_steps) * trace_steps
            prompt = max(load.context - warm_up - tokens // batch, min(load.context, SHORTEST_PROMPT))
            if (run := cls(load, batch, prompt, warm_up, tokens)).fitting(kv_tokens) >= batch:
                return run
        raise ValueError(f"{load}: no request fits in the target's {max(kv_tokens, 0):,} tokens of KV")

    @classmethod
    def saved_as(cls, fields: dict[str, Any]) -> Run:
        return replace(cls(**fields), load=Load(**fields["load"]))

    @property
    def trace(self) -> Trace:
        return Trace.load(self.load.dataset, self.load.temperature, self.prompt)

    @property
    def reply(self) -> int:
        """A request's mean length of reply when the timing ends."""
        return self.warm_up + self.tokens // self.batch

    @property
    def most_tokens(self) -> int:
        """That a request may get. Not even the luckiest ends before the timing does."""
        return 2 * self.reply + 256

    @property
    def mean_context(self) -> int:
        return self.prompt + (self.warm_up + self.reply) // 2

    def fitting(self, kv_tokens: int) -> int:
        return min(self.load.users, kv_tokens // (self.prompt + self.reply + _RESERVE))

    def starts(self, target: int = 0) -> list[int]:
        """Of one target's requests. All targets' together are spread evenly over the trace."""
        count, steps = self.batch * self.load.targets, len(self.trace.ranks)
        return [index * steps // count for index in range(target, count, self.load.targets)]
