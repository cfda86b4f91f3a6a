"""Runs one forward at a time: a draft step for every target together, or a chunk of prefill."""

from __future__ import annotations

from collections.abc import Callable

from spectre.draft.engine import Engine, Logits
from spectre.draft.priority import fair_shares
from spectre.draft.sequences import Target

_SMALLEST_CHUNK = 32
_LARGEST_CHUNK = 4096
# A chunk cannot be interrupted, so it is sized to hold others up for about this many draft steps.
_CHUNK_STEPS = 4
_STEPS_BETWEEN_CHUNKS = 8


class Stepper:
    def __init__(
        self, engine: Engine, step_rows: int, largest_chunk: int, clock: Callable[[], float]
    ) -> None:
        self._engine = engine
        self._step_rows = step_rows
        self._largest_chunk = min(largest_chunk, _LARGEST_CHUNK)
        self._clock = clock
        self._chunk = min(2 * _SMALLEST_CHUNK, self._largest_chunk)
        self._step_seconds = 0.0
        self._steps_since_chunk = 0
        self.steps = 0
        self.drafted_tokens = 0
        self.prefilled_tokens = 0
        self.busy_seconds = 0.0

    @property
    def prefill_is_due(self) -> bool:
        """Running sequences go first, but not for ever."""
        return self._steps_since_chunk >= _STEPS_BETWEEN_CHUNKS

    def decode(self, targets: list[Target]) -> None:
        job = targets[0].job
        if len(targets) == 1 and job is not None and not job.cursor and len(job.rows) <= self._step_rows:
            # With nothing to share out, the job's feeds are the step's.
            logits, seconds = self._step(job.rows, job.positions, job.tokens, job.top)
            targets[0].record_step(len(job.rows))
            job.take(logits, 0, len(job.rows), seconds)
        else:
            self._decode_shares(targets)

    def _decode_shares(self, targets: list[Target]) -> None:
        jobs = [(target, target.job) for target in self._rotate(targets) if target.job is not None]
        shares = fair_shares([len(job.rows) - job.cursor for _, job in jobs], self._step_rows)
        rows: list[int] = []
        positions: list[int] = []
        tokens: list[int] = []
        for (_, job), share in zip(jobs, shares, strict=True):
            feeds = slice(job.cursor, job.cursor + share)
            rows += job.rows[feeds]
            positions += job.positions[feeds]
            tokens += job.tokens[feeds]
        logits, seconds = self._step(rows, positions, tokens, max(job.top for _, job in jobs))
        offset = 0
        for (target, job), share in zip(jobs, shares, strict=True):
            if share:
                job.take(logits, offset, share, seconds)
                offset += share
                target.record_step(share)

    def _step(
        self, rows: list[int], positions: list[int], tokens: list[int], top: int
    ) -> tuple[Logits, float]:
        started = self._clock()
        logits = self._engine.decode(rows, positions, tokens, top)
        seconds = self._record(started)
        self._step_seconds += 0.25 * (seconds - self._step_seconds) if self._step_seconds else seconds
        self._steps_since_chunk += 1
        self.drafted_tokens += len(rows)
        return logits, seconds

    def prefill(self, targets: list[Target]) -> list[tuple[Target, list[int]]]:
        """Returns the sequences of each target that became ready."""
        targets = self._rotate(targets)
        demands = [sum(s.committed - s.fed for s in target.prefilling.values()) for target in targets]
        chunks, ready = [], []
        for target, share in zip(targets, fair_shares(demands, self._chunk), strict=True):
            finished = []
            # The shortest first, so that one long prompt does not keep the rest from being drafted.
            for sequence in sorted(target.prefilling.values(), key=lambda s: s.committed - s.fed):
                count = min(sequence.committed - sequence.fed, share)
                if count:
                    chunks.append(
                        (sequence.row, sequence.fed, sequence.tokens[sequence.fed : sequence.fed + count])
                    )
                    sequence.fed += count
                    share -= count
                if sequence.fed == sequence.committed:
                    sequence.prefilling = False
                    finished.append(target.prefilling.pop(sequence.number).number)
            if finished:
                ready.append((target, finished))
        self._steps_since_chunk = 0
        if chunks:
            started = self._clock()
            self._engine.prefill(chunks)
            self._resize_chunk(sum(len(tokens) for _, _, tokens in chunks), self._record(started))
        return ready

    def _resize_chunk(self, tokens: int, seconds: float) -> None:
        self.prefilled_tokens += tokens
        # A forward has a fixed cost that no smaller chunk avoids: prefills do not replay a whole graph.
        allowed = max(_CHUNK_STEPS * self._step_seconds, 0.025)
        if seconds > 1.5 * allowed and self._step_seconds:
            self._chunk = max(self._chunk * 3 // 4, _SMALLEST_CHUNK)
        elif tokens == self._chunk and (seconds < allowed or (not self._step_seconds and seconds < 0.25)):
            self._chunk = self._chunk * 3 // 2
        self._chunk = min(self._chunk, self._largest_chunk)

    def _record(self, started: float) -> float:
        seconds = max(self._clock() - started, 1e-6)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[Target]) -> list[Target]:
        turn = self.steps % len(targets)
        return targets[turn:] + targets[:turn]
