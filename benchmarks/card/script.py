"""The text that scripted models write, in a vocabulary so small that sampling costs a CPU next to nothing.

A token is a symbol and a code. Symbols follow a shift register, so any four in a row tell the place in a
trace, however a prompt was cut, and no passage repeats for lookup to find. The code tells which of the
drafter's guesses the token is, mixed with the four tokens before it. So a wrong slot, position or cached
token gives a wrong reply.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.simulation.traces import VOCAB_SIZE, Trace
from spectre.sim.script import TOP

WINDOW = 4
_CODES, _PLACES = 16, 2**16 - 1
_IMPOSSIBLE = 1e-30
_MOST_ROWS = 2**14  # of logits in a forward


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
        self._traces = traces
        self._tables: dict[tuple[str, int], tuple[np.ndarray, ...]] = {}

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
        codes, (_, ends, logits) = (tokens - salts) % _CODES, self.tables(role, VOCAB_SIZE)
        cuts = (len(prompt) - 1 + np.arange(len(reply))[:, None] > ends[steps]).sum(axis=1)
        is_possible = self._draws[steps, np.minimum(codes, TOP)] * (codes <= TOP) > 0
        is_chosen = is_possible if role == "target" else codes == logits[steps, cuts].argmax(axis=1)
        is_right = (tokens >> 4 << 4 == firsts) & is_chosen
        return None if is_right.all() else int(is_right.argmin())

    def tables(self, role: str, vocab_size: int) -> tuple[np.ndarray, ...]:
        """For `write_logits`: what follows each register, and by step each cut's last position and logits.

        The last of the logits is that of every token that is not listed.
        """
        if (key := (role, vocab_size)) not in self._tables:
            most = max(len(trace.cuts) for trace in self._traces) if role == "draft" else 0
            ends, logits = [], []
            for trace in self._traces:
                cuts = [*trace.cuts, *[(2**62, trace)] * (most + 1)] if role == "draft" else []
                ends.append(np.tile([limit - 2 for limit, _ in cuts[:most]], (len(trace.ranks), 1)))
                each = [_drafters_logits(trace, cut, vocab_size) for _, cut in cuts[: most + 1]]
                logits.append(np.stack(each or [_targets_logits(trace)], axis=1))
            self._tables[key] = self._next, np.concatenate(ends), np.concatenate(logits, dtype=np.float32)
        return self._tables[key]


def _targets_logits(trace: Trace) -> np.ndarray:
    """One token stands for all that the drafter did not rank."""
    return np.log(np.pad(trace.draws, ((0, 0), (0, 1))) + _IMPOSSIBLE) * (trace.temperature or 1)


def _drafters_logits(trace: Trace, cut: Trace, vocab_size: int) -> np.ndarray:
    """A code is a rank with the whole context, so under a cut the target's code trades places."""
    logits, steps = cut.stated_logits(vocab_size), np.arange(len(cut.ranks))
    whole, seen = (steps, trace.ranks), (steps, cut.ranks)
    logits[whole], logits[seen] = logits[seen], logits[whole]
    return logits


class Player:
    """A model's side of a script. It reads nothing on the host, so a real graph can capture it."""

    def __init__(
        self, script: Script, role: str, vocab_size: int, device: Any, in_numpy: bool = False
    ) -> None:
        """NumPy takes a CPU less time, which an emulated card would count as its host's."""
        import torch

        self._view = torch.Tensor.numpy if in_numpy else lambda tensor: tensor
        tables = (
            *script.tables(role, vocab_size),
            range(TOP + 1),
            range(WINDOW - 1, -1, -1),
            range(_MOST_ROWS),
        )
        self._next, self._ends, self._logits, self._ranks, self._back, self._rows = (
            self._view(torch.tensor(table, device=device)) for table in tables
        )
        # A graph reads it anew at each replay.
        self._tree_back = torch.zeros((_MOST_ROWS, WINDOW), dtype=torch.int64, device=device)

    def read_trees(self, batch: Any) -> None:
        """Before their forward: how far behind its position each row finds its last tokens, by the mask."""
        import torch

        verify, device = batch.spec_info, self._tree_back.device
        width = verify.trees.ancestors.shape[1]
        columns = torch.arange(1 - WINDOW, width, device=device)
        if verify.custom_mask is None:  # The CPU's backend has none, and no padding.
            is_fed = np.arange(width) < np.array(verify.ragged_verify_layout.verify_lens_cpu)[:, None]
            seen = torch.tensor(
                np.pad(verify.trees.ancestors[is_fed], ((0, 0), (WINDOW - 1, 0)), constant_values=True)
            )
        else:
            ends = (batch.seq_lens + width)[:, None].expand(-1, width).reshape(-1).cumsum(0)
            seen = verify.custom_mask[ends[:, None] + (columns - width)]
        last = torch.where(seen, columns, -WINDOW).topk(WINDOW).values.flip(1)
        self._tree_back[: len(seen)] = seen.sum(1, keepdim=True) - WINDOW - last

    def write_logits(self, logits: Any, batch: Any, page_table: Any, cache: Any) -> None:
        """`cache` has a number for each KV slot, and keeps the token there."""
        given = logits, page_table, cache, batch.out_cache_loc, batch.input_ids, *_sampled_places(batch)
        logits, page_table, cache, fed_slots, tokens, rows, positions = map(self._view, given)
        cache[fed_slots] = _cast(tokens % VOCAB_SIZE, cache)
        back = self._view(self._tree_back[: len(rows)]) if is_tree(batch) else self._back
        slots = page_table[rows[:, None], (positions[:, None] - back).clip(min=0)]
        # A graph's padding reads slots that the real model wrote.
        registers, salts = _read(_cast(cache[slots], self._ranks) % VOCAB_SIZE)
        steps, firsts = self._next[registers].T
        cuts = (positions[:, None] > self._ends[steps]).sum(1) if self._ends.shape[1] else 0
        values = _cast(self._logits[steps, cuts], logits)
        logits[:] = values[:, -1:]
        listed = firsts[:, None] + (salts[:, None] + self._ranks) % _CODES
        logits[self._rows[: len(rows), None], listed] = values[:, :-1]


def _cast(array: Any, like: Any) -> Any:
    return array.astype(like.dtype) if isinstance(array, np.ndarray) else array.to(like.dtype)


def is_tree(batch: Any) -> bool:
    return getattr(batch.spec_info, "tree_topk", 1) != 1


def is_scoring(batch: Any) -> bool:
    """A prefill that returns logprobs, as `spectre plan` sends."""
    return bool(batch.return_logprob) and not (
        batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()
    )


def _sampled_places(batch: Any) -> tuple[Any, Any]:
    """For each row of logits, its request's row in the page table and its token's position."""
    import torch

    rows, count = batch.req_pool_indices, len(batch.input_ids)
    if batch.forward_mode.is_decode():
        return rows, batch.positions
    if is_scoring(batch):
        return rows.repeat_interleave(batch.extend_seq_lens), batch.positions
    if not batch.forward_mode.is_target_verify():
        return rows, batch.seq_lens - 1
    places = torch.arange(count, device=rows.device)
    if (layout := batch.spec_info.ragged_verify_layout) is None:
        return rows[places // (count // len(rows))], batch.positions
    owners = torch.searchsorted(layout.qo_indptr_device[1:].long(), places, right=True)
    return rows[owners.clamp_(max=len(rows) - 1)], batch.positions
