"""What a test and a graph-replaying server tell each other, through two files."""

import contextlib
import json
import os
from collections import Counter
from pathlib import Path

_VARIABLE = "GRAPH_CONTROLS"
GRAPHS = ("--attention-backend=triton", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", 1, 4)


class Controls:
    def __init__(self, folder):
        self._settings, self._events = Path(folder, "settings.json"), Path(folder, "events")

    @classmethod
    def create(cls, folder, **settings):
        folder.mkdir()
        controls = cls(folder)
        controls._write(settings)
        controls._events.touch()
        return controls

    @classmethod
    def of_this_server(cls):
        return cls(os.environ[_VARIABLE])

    @property
    def environment(self):
        return {_VARIABLE: str(self._settings.parent), "TRITON_INTERPRET": "1"}

    @property
    def options(self):
        """For `Sglang`."""
        return {"env": self.environment, "module": "tests.graphs.server"}

    def get(self, name):
        return json.loads(self._settings.read_text()).get(name)

    @contextlib.contextmanager
    def set(self, **settings):
        self._write(settings)
        try:
            yield
        finally:
            self._write({})

    def note(self, kind, width, rows):
        with self._events.open("a") as events:
            events.write(f"{kind} {width} {rows}\n")

    def events(self):
        """Counts of (kind, width, rows), where kind is capture, replay, ragged or eager."""
        lines = map(str.split, self._events.read_text().splitlines())
        return Counter((kind, int(width), int(rows)) for kind, width, rows in lines)

    def _write(self, settings):
        # In one step, since the server may be reading.
        draft = self._settings.with_suffix(".new")
        draft.write_text(json.dumps(settings))
        draft.replace(self._settings)
