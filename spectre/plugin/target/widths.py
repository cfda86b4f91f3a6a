"""The widths that a target can run, each with its attention backend and captured graphs."""

from __future__ import annotations

import bisect
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from spectre.host import (
    EagerRunner,
    SpeculativeAlgorithm,
    build_attention_backends,
    get_spec,
    ragged_verify_compact_enabled,
)

_FREE_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12)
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

    def __init__(self, model_runner: Any, widths: list[int]) -> None:
        self._runner = model_runner
        self._widest = widths[-1]
        is_free = not self._has_graphs and getattr(model_runner.attn_backend, "verifies_any_width", False)
        # Then the server's own backend runs every verify, with a length for each request.
        self.is_ragged: bool = is_free or ragged_verify_compact_enabled()
        self._narrow = [] if is_free else widths[:-1]
        self._states: dict[int, tuple[Any, Any]] = {}
        self._largest_batches: dict[int, int] = {}
        self._build_narrow()

    def up_to(self, widest: int) -> list[int]:
        if not 1 < widest <= self._widest or not (self.is_ragged or widest in (*self._narrow, self._widest)):
            raise ValueError(f"this server cannot verify at width {widest}")
        return [w for w in (_FREE_WIDTHS if self.is_ragged else self._narrow) if w < widest] + [widest]

    def widest_at(self, batch: int) -> int:
        """A width without a graph for this batch is out, unless plain decoding has none either."""
        captured = [width for width, largest in self._largest_batches.items() if batch <= largest]
        return max(captured, default=self._widest)

    def rows_to_run(self, batch: int, rows: int) -> int:
        """Ragged graphs are captured for some numbers of rows, whatever the batch."""
        graphs = self._runner.decode_cuda_graph_runner
        if not self._has_graphs or batch > graphs.max_bs:
            return rows
        return graphs.capture_num_tokens[bisect.bisect_left(graphs.capture_num_tokens, rows)]

    @property
    def switched_off(self) -> list[str]:
        return [
            f"width {width} above batch {largest}, where it has no graph"
            for width, largest in self._largest_batches.items()
            if largest < self._largest_batches[1]
        ]

    @contextlib.contextmanager
    def using(self, width: int) -> Iterator[None]:
        """Only for the round: prefill graphs were captured with the server's own backend."""
        runner = self._runner
        own = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._states.get(width, own)
        try:
            yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = own

    @contextlib.contextmanager
    def recapturing(self) -> Iterator[None]:
        """Around SGLang's own recapture, when weights may have moved. Old graphs go first, to make room."""
        self._states.clear()
        gc.collect()
        yield
        self._build_narrow()

    @property
    def _has_graphs(self) -> bool:
        graphs = self._runner.decode_cuda_graph_runner
        return graphs is not None and not isinstance(graphs, EagerRunner)

    def _build_narrow(self) -> None:
        # Widest first, so that narrower graphs fit in the memory pool that it leaves.
        for width in reversed(self._narrow):
            self._states[width] = self._build(width)
        if self._has_graphs:
            self._largest_batches = {width: self._states[width][1].max_bs for width in self._narrow}
            self._largest_batches[self._widest] = self._runner.decode_cuda_graph_runner.max_bs

    def _build(self, width: int) -> tuple[Any, Any]:
        runner = self._runner
        own = runner.attn_backend, runner.spec_algorithm
        shape = {"speculative_num_steps": width - 1, "speculative_num_draft_tokens": width}
        try:
            with get_spec().override(**(shape if width > 1 else _NO_SPECULATION)):
                runner.spec_algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
                # It shares the server's workspace, since two widths never run at once.
                runner.attn_backend = backend = build_attention_backends(model_runner=runner).attn_backend
                runner.kv_index_translator.bind_and_verify_backends([backend])
                graphs = runner.decode_cuda_graph_runner
                return backend, type(graphs)(runner) if self._has_graphs else graphs
        finally:
            runner.attn_backend, runner.spec_algorithm = own
