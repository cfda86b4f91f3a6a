"""The widths that a target can run, each with its attention backend and captured graphs."""

from __future__ import annotations

import bisect
import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

import torch

from spectre.host import (
    EagerRunner,
    SpeculativeAlgorithm,
    build_attention_backends,
    envs,
    get_parallel,
    get_spec,
    ragged_verify_compact_enabled,
)
from spectre.host.release import tables
from spectre.plugin.target import adapters
from spectre.plugin.target.backends import has_one_width, must_pad, obstacle_to_trees, unverified_chunk
from spectre.plugin.target.graph_budget import TREE_TOPK, captured_trees
from spectre.plugin.target.tree_room import TreeRoom

logger = logging.getLogger(__name__)

_FREE_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_FREE_TREE_BATCH = 4  # On a CPU, a larger batch has no rows to spare.
_NO_SPECULATION = dict.fromkeys(
    (
        "speculative_algorithm",
        "speculative_num_steps",
        "speculative_num_draft_tokens",
        "speculative_eagle_topk",
    )
)


class Widths:
    """A graph replays one width, and FA3 reads its width once, when it is built.

    The widest is the server's own. Width 1 is built as on a plain server, and so costs what it does there.
    """

    def __init__(self, model_runner: Any, widths: list[int], widest_tree: int = 0) -> None:
        self._runner = model_runner
        self._widest = widths[-1]
        # Then the server's own backend runs every verify.
        self._is_free = not self._has_graphs and getattr(
            model_runner.attn_backend, "verifies_any_width", False
        )
        self.is_ragged: bool = (self._is_free or ragged_verify_compact_enabled()) and not must_pad(
            model_runner
        )
        self._narrow = [] if self._is_free else [1] if has_one_width(model_runner) else widths[:-1]
        self.failed: set[int] = set()  # in the self-check
        self._chunk = unverified_chunk(model_runner)
        # Position and page tables end with the context.
        context = model_runner.model_config.context_len
        self.longest_sequence: int = min(self._chunk or context, context)
        # The (owner, name) of all that a width has for itself, and by width their values
        self._places = [(model_runner, "attn_backend"), (model_runner, "decode_cuda_graph_runner")]
        self._places += adapters.graph_records(model_runner.lora_manager)
        self._states: dict[int, list[Any]] = {}
        self._largest_batches: dict[int, int] = {}
        self._tree_states: dict[int, list[Any]] = {}
        self.trees = TreeRoom(self._widest, self.longest_sequence)
        self._choose_trees(widest_tree)
        self._build_narrow()

    @property
    def has_ragged_trees(self) -> bool:
        """Otherwise they are padded, and each width has its own backend and graphs."""
        return self._is_free

    @property
    def usable(self) -> list[int]:
        narrow = _FREE_WIDTHS if self._takes_any else self._narrow
        return sorted({w for w in (*narrow, self._widest) if w <= self._widest} - self.failed)

    def up_to(self, widest: int) -> list[int]:
        """If all of these failed, the narrowest verify that did not stands in."""
        if not 1 < widest <= self._widest or not (self._takes_any or widest in (*self._narrow, self._widest)):
            raise ValueError(f"this server cannot verify at width {widest}")
        widths = sorted({w for w in (*self.usable, widest) if w <= widest} - self.failed)
        return widths if widths[1:] else self.usable[:2]

    def widest_at(self, batch: int) -> int:
        """A width without a graph for this batch is out, unless plain decoding has none either."""
        captured = [width for width, largest in self._largest_batches.items() if batch <= largest]
        return max(captured, default=self._widest)

    def holding(self, width: int) -> int:
        """The width whose backend and graphs run this one. Compact graphs take any chains up to their own."""
        return next((narrow for narrow in self._narrow if narrow >= width), self._widest)

    @property
    def token_buckets(self) -> tuple[int, ...]:
        """The numbers of rows that `rows_to_run` rounds up to."""
        has_buckets = self.is_ragged and self._has_graphs
        return tuple(self._runner.decode_cuda_graph_runner.capture_num_tokens) if has_buckets else ()

    def rows_to_run(self, batch: int, rows: int) -> int:
        """The compact graphs in use were captured for some numbers of rows, whatever the batch."""
        graphs = self._runner.decode_cuda_graph_runner
        if not self._has_graphs or batch > graphs.max_bs:
            return rows
        return graphs.capture_num_tokens[bisect.bisect_left(graphs.capture_num_tokens, rows)]

    def pad(self) -> None:
        """Gives up the compact layout, and captures padded graphs in place of its own."""
        self.is_ragged = False
        envs.SGLANG_RAGGED_VERIFY_MODE.set("static")
        if self._is_free:
            self.trees.drop("they need the compact layout")
        if self._has_graphs:
            with torch.no_grad():
                self._runner.init_decode_cuda_graph()

    @property
    def switched_off(self) -> list[str]:
        return [
            f"width {width} above batch {largest}, where it has no graph"
            for width, largest in self._largest_batches.items()
            if largest < self._largest_batches[1]
        ] + [
            f"drafts in a batch with a request of {self._chunk} tokens or more, "
            "since this backend verifies without the model's chunked attention"
        ] * bool(self._chunk)

    @contextlib.contextmanager
    def using(self, width: int, is_tree: bool = False) -> Iterator[None]:
        """Only for the round: prefill graphs were captured with the server's own backend."""
        own = self._read()
        self._write(
            self._tree_states.get(width, own) if is_tree else self._states.get(self.holding(width), own)
        )
        try:
            yield
        finally:
            self._write(own)

    @contextlib.contextmanager
    def recapturing(self) -> Iterator[None]:
        """Around SGLang's own recapture, when weights may have moved. Old graphs go first, to make room."""
        self._states.clear()
        self._tree_states.clear()
        gc.collect()
        yield
        self._build_narrow()

    @property
    def _takes_any(self) -> bool:
        return self._is_free or self.is_ragged

    @property
    def _has_graphs(self) -> bool:
        graphs = self._runner.decode_cuda_graph_runner
        return graphs is not None and not isinstance(graphs, EagerRunner)

    def _choose_trees(self, widest: int) -> None:
        if not widest:
            self.trees.why_none = "the server did not start in auto mode"
        elif obstacle := obstacle_to_trees(self._runner, self._has_graphs):
            self.trees.why_none = obstacle
        elif self._is_free:
            widths = sorted(w for w in {*_FREE_WIDTHS[1:], self._widest} if w <= widest)
            self.trees.largest_batches = dict.fromkeys(widths, _FREE_TREE_BATCH)
        else:
            self.trees.largest_batches = dict.fromkeys(captured_trees(widest), 0)
            if not self.trees.largest_batches:
                self.trees.why_none = f"they are all wider than the given width of {widest}"

    def _build_narrow(self) -> None:
        # Widest first, so that narrower graphs fit in the memory pool that it leaves.
        for width in reversed(self._narrow):
            self._states[width] = self._build(width)
        if self._has_graphs:
            self._largest_batches = {width: self._states[width][1].max_bs for width in self._narrow}
            self._largest_batches[self._widest] = self._runner.decode_cuda_graph_runner.max_bs
            for width in list(self.trees.largest_batches):
                self._build_trees(width)

    def _build_trees(self, width: int) -> None:
        """A server does well without, so a kernel that refuses them must not stop it."""
        try:
            with envs.SGLANG_RAGGED_VERIFY_MODE.override("static"):
                self._tree_states[width] = self._build(width, speculative_eagle_topk=TREE_TOPK)
            graphs = self._tree_states[width][1]
            self.trees.largest_batches[width] = graphs.max_bs
            for size in graphs.capture_bs:  # Or the move's kernel would be compiled in the middle of a reply.
                slots = torch.zeros(size * width, dtype=torch.int64, device=self._runner.device)
                self._runner.token_to_kv_pool.move_kv_cache(slots, slots)
        except Exception:
            if get_parallel().tp_group.world_size > 1:  # The other ranks would wait in this capture for ever.
                raise
            logger.exception("SPECTRE could not capture trees of width %d", width)
            self.trees.drop("their graphs could not be captured", width)

    def _build(self, width: int, **shape: int) -> list[Any]:
        runner, own, algorithm = self._runner, self._read(), self._runner.spec_algorithm
        shape |= {"speculative_num_steps": width - 1, "speculative_num_draft_tokens": width}
        try:
            with get_spec().override(**(shape if width > 1 else _NO_SPECULATION)):
                runner.spec_algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
                # It shares the server's workspace, since two widths never run at once.
                runner.attn_backend = backend = build_attention_backends(model_runner=runner).attn_backend
                getattr(runner, tables.SLOT_TRANSLATOR).bind_and_verify_backends([backend])
                if self._has_graphs:
                    runner.decode_cuda_graph_runner = type(runner.decode_cuda_graph_runner)(runner)
                return self._read()
        finally:
            runner.spec_algorithm = algorithm
            self._write(own)

    def _read(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._places]

    def _write(self, state: list[Any]) -> None:
        for (owner, name), value in zip(self._places, state, strict=True):
            setattr(owner, name, value)
