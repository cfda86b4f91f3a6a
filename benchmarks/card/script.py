"""The text that scripted models write, in a vocabulary so small that sampling costs a CPU next to nothing.

A token is a symbol and a code. Symbols follow a shift register, so any four in a row tell the place in a
trace, however a prompt was cut, and no passage repeats for lookup to find. The code tells which of the
drafter's guesses the token is, mixed with the four tokens before it. So a wrong slot, position or cached
token gives a wrong reply.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.simulation.traces import Trace

VOCAB_SIZE, WINDOW = 256, 4
_CODES, _PLACES = 16, 2**16 - 1
_IMPOSSIBLE = 1e-30


def _symbols() -> np.ndarray:
    register, symbols = 0xACE1, []
    for _ in range(_PLACES):
        for _ in range(4):
            bit = (register >> 15 ^ register >> 13 ^ register >> 12 ^ register >> 10) & 1
            register = (register << 1 | bit) & _PLACES
        symbols.append(register % _CODES)
    return np.array(symbols)


def _read(windows: Any) -> tuple[Any, Any]:
    """The register that each row of tokens spells, and what they add to the next code. Tensors work too."""
    symbols = windows >> 4
    return symbols[:, 0] << 12 | symbols[:, 1] << 8 | symbols[:, 2] << 4 | symbols[:, 3], windows.sum(1)


class Script:
    """Each trace goes round and round in a stretch of the places."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._symbols, self.stretch = _symbols(), _PLACES // len(traces)
        lengths, places = [len(trace.ranks) for trace in traces], np.arange(_PLACES)
        owners = np.minimum(places // self.stretch, len(traces) - 1)
        steps = np.cumsum([0, *lengths])[owners] + places % self.stretch % np.array(lengths)[owners]
        registers, _ = _read(self._symbols[places[:, None] - np.arange(WINDOW, 0, -1)] << 4)
        # By register: the next token's step in the traces, and the first token with its symbol
        self._next = np.zeros((_PLACES + 1, 2), np.int64)
        self._next[registers] = np.stack([steps, self._symbols << 4], axis=1)
        # By step: the chances of the drafter's guesses, and then of all other tokens together
        self._draws = np.concatenate([trace.draws for trace in traces])
        self._stated = np.concatenate([trace.chances for trace in traces])
        self._temperatures = np.repeat([trace.temperature or 1 for trace in traces], lengths)

    def prompt(self, trace: int, step: int, length: int, seed: int) -> list[int]:
        """Its reply begins at that step of that trace."""
        tokens = np.random.default_rng(seed).integers(VOCAB_SIZE, size=max(length, WINDOW))
        last = self._symbols[trace * self.stretch + step - np.arange(WINDOW, 0, -1)]
        tokens[-WINDOW:] = last << 4 | tokens[-WINDOW:] % _CODES
        return tokens.tolist()

    def first_wrong(self, role: str, prompt: list[int], reply: list[int]) -> int | None:
        """The place of the first token that this model cannot have written. A drafter must be greedy."""
        text = np.array(prompt[-WINDOW:] + reply)
        registers, salts = _read(np.lib.stride_tricks.sliding_window_view(text, WINDOW)[:-1])
        (steps, firsts), tokens = self._next[registers].T, text[WINDOW:]
        ranks, most = (tokens - salts) % _CODES, self._draws.shape[1] - 1
        is_possible = (ranks <= most) & (self._draws[steps, np.minimum(ranks, most)] > 0)
        is_right = (tokens >> 4 << 4 == firsts) & (is_possible if role == "target" else ranks == 0)
        return None if is_right.all() else int(is_right.argmin())

    def tables(self, role: str, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """For `write_logits`. By step, the last of the logits is that of every token that is not listed."""
        if role == "target":
            listed = np.pad(self._draws, ((0, 0), (0, 1)))
            logits = np.log(listed + _IMPOSSIBLE) * self._temperatures[:, None]
        else:
            stated = self._stated + 1e-4
            rest = (1 - stated.sum(axis=1)) / (vocab_size - stated.shape[1])
            listed = np.column_stack([stated, np.clip(rest, _IMPOSSIBLE, stated[:, -1])])
            # Chances were rounded, so the rank breaks their ties.
            logits = np.log(listed) - 1e-3 * np.arange(listed.shape[1])
        return self._next, logits.astype(np.float32)


class Player:
    """A model's side of a script. It reads nothing on the host, so a real graph can capture it."""

    def __init__(self, script: Script, role: str, vocab_size: int, device: Any) -> None:
        import torch

        self._next, self._logits = (torch.tensor(t, device=device) for t in script.tables(role, vocab_size))
        self._ranks = torch.arange(self._logits.shape[1] - 1, device=device)
        self._back = torch.arange(WINDOW - 1, -1, -1, device=device)

    def write_logits(self, logits: Any, batch: Any, page_table: Any, cache: Any) -> None:
        """`cache` has a number for each KV slot, and keeps the token there."""
        cache[batch.out_cache_loc] = (batch.input_ids % VOCAB_SIZE).to(cache.dtype)
        rows, positions = _sampled_places(batch)
        slots = page_table[rows[:, None], (positions[:, None] - self._back).clamp_(min=0)]
        # A graph's padding reads slots that the real model wrote.
        registers, salts = _read(cache[slots].long() % VOCAB_SIZE)
        steps, firsts = self._next[registers].unbind(1)
        values = self._logits[steps].to(logits.dtype)
        logits.copy_(values[:, -1:])
        logits.scatter_(1, firsts[:, None] + (salts[:, None] + self._ranks) % _CODES, values[:, :-1])


def _sampled_places(batch: Any) -> tuple[Any, Any]:
    """For each row of logits, its request's row in the page table and its token's position."""
    import torch

    rows, count = batch.req_pool_indices, len(batch.input_ids)
    if batch.forward_mode.is_decode():
        return rows, batch.positions
    if not batch.forward_mode.is_target_verify():
        return rows, batch.seq_lens - 1
    places = torch.arange(count, device=rows.device)
    if (layout := batch.spec_info.ragged_verify_layout) is None:
        return rows[places // (count // len(rows))], batch.positions
    owners = torch.searchsorted(layout.qo_indptr_device[1:].long(), places, right=True)
    return rows[owners.clamp_(max=len(rows) - 1)], batch.positions
