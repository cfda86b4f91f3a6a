"""SGLang's graph backend on recorded graphs, with the mistakes that a test can plant in it."""

import contextlib
import copy
import time

import torch
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

from tests.graphs import attention
from tests.graphs.controls import Controls
from tests.graphs.recording import Graph

controls = Controls.of_this_server()
_by_width = {}
_Interface = FullCudaGraphBackend.__base__  # Its name and module depend on SGLang's version.


class RecordedGraphs(_Interface):
    def __init__(self, runner, **_):
        self._runner, self._width = runner, runner.captured_req_width
        self._graphs = {}
        _by_width[self._width] = self

    @property
    def _mistake(self):
        """`mistake` is in every graph. `mistakes` has one for each width, and one for compact graphs."""
        layout = "compact" if self._runner.ragged_verify_mode else str(self._width)
        return controls.get("mistake") or (controls.get("mistakes") or {}).get(layout)

    def capture_session(self, stream):
        self._last_positions = self._runner.buffers.positions.clone()
        return contextlib.nullcontext()

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        def with_frozen_value():
            self._runner.buffers.positions.fill_(position_at_capture)
            return forward_fn()

        position_at_capture = int(self._runner.buffers.positions[0])
        is_frozen = self._mistake == "frozen value"
        self._graphs[shape_key] = Graph(with_frozen_value if is_frozen else forward_fn)
        controls.note("capture", self._width, shape_key.size)

    def can_run(self, forward_batch, shape_key):
        return shape_key in self._graphs

    def replay_session(self):
        return contextlib.nullcontext()

    def replay(self, shape_key, static_forward_batch, **_):
        graph, buffers, mistake = self._graphs[shape_key], self._runner.buffers, self._mistake
        positions = buffers.positions.clone()
        if mistake == "stale buffer":
            buffers.positions.copy_(self._last_positions)
        elif mistake == "wrong padding":
            buffers.out_cache_loc[self._runner.raw_num_token :] = int(buffers.out_cache_loc[0])
        elif mistake == "wrong width":
            graph = _by_width[max(width for width in _by_width if width < 16)]._graphs[shape_key]
        self._last_positions = positions
        controls.note("replay", self._width, static_forward_batch.batch_size)
        if self._runner.raw_num_token < self._width * static_forward_batch.batch_size:
            controls.note("ragged", self._width, static_forward_batch.batch_size)
        time.sleep(controls.get("replay_seconds") or 0)
        with attention.without_windows() if mistake == "no window" else contextlib.nullcontext():
            return graph.replay()

    def cleanup(self):
        self._graphs.clear()


def plant_tree_mistakes():
    """Either leaves a tree of the width that `mistakes` names as a chain would be."""
    from spectre.plugin.target import trees, worker

    def has(mistake, width):
        return (controls.get("mistakes") or {}).get(str(width)) == mistake

    def mask(self, *args):
        if has("wrong mask", self.parents.shape[1]):
            self = copy.copy(self)
            self.ancestors_on_device = torch.ones(self.ancestors.shape, dtype=torch.bool).tril()
        return right_mask(self, *args)

    def move_path(pool, slots, *args):
        if not has("wrong move", slots.shape[1]):
            trees.move_path(pool, slots, *args)

    right_mask, trees.Trees.mask, worker.move_path = trees.Trees.mask, mask, move_path


def move_weights(model):
    """As quantised weights may on an update. What they leave behind is soon overwritten."""
    with torch.inference_mode(False), torch.no_grad():
        for parameter in model.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.zero_()
