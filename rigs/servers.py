"""Real SGLang servers on tiny models, with SGLang's strict memory checks on."""

import contextlib
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import openai
import psutil
import requests

from spectre.bench.endpoint import statuses_in
from spectre.launch import servers as launch
from spectre.launch.machine import Placement
from spectre.settings import MODES

STRICT = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1", "SGLANG_CHECK_KV_PAGE_INVARIANTS": "1"}
# After a crash SGLang would wait a minute for a core dump.
_NO_DUMPS = {"SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0", "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0"}
# As on a GPU, unless a test gives --disable-overlap-schedule.
OVERLAP = {"SPECTRE_CPU_OVERLAP": "1"}
LAUNCHER = "sglang.launch_server"
# Three times as quick to start, but only on a CPU and without --dp, whose workers start from threads.
FORKING = "rigs.forking_server"
START_SECONDS = 400
_given_ports = set()


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it before the server starts."""
    for port in range(20000 + os.getpid() % 100 * 100, 32000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _given_ports:
                _given_ports.add(port)
                return port
    raise OSError("no free port")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(min(len(items), 64)) as pool:
        return list(pool.map(function, items))


class Sglang:
    """Starts at once. `ready` waits for it, so that several can start side by side.

    Mocks and proxies speak TCP without keys, so a server with a role waives the link's guard, unless it has
    keys or `insecure` is false.
    """

    def __init__(
        self, name, model, logs, *flags, env=None, prefix=(), host="127.0.0.1", module=LAUNCHER, insecure=True
    ):
        given = {word for flag in flags for word in str(flag).split("=")}
        if insecure and given & {"--spectre-role", "SPECTRE"} and "--spectre-keys" not in given:
            flags = ("--spectre-insecure=true", *flags)
        spec = launch.sglang_spec(name, str(model), free_port(), Placement(), host=host)
        command = [word for word in spec.command if word != "--disable-overlap-schedule"]
        command[command.index(LAUNCHER)] = module
        self.spec = replace(spec, command=(*prefix, *command, *map(str, flags)))
        self.url = spec.url
        self._logs, self._env = (
            logs,
            {"OMP_NUM_THREADS": "1", **STRICT, **OVERLAP, **_NO_DUMPS, **(env or {})},
        )
        self.start()

    def start(self):
        with mock.patch.object(Placement, "environment", return_value=self._env):
            self.server = launch.Server(self.spec, self._logs)
        return self

    def ready(self):
        def answers():
            assert self.server.is_running(), self.log[-4000:]
            return self.server.is_ready()

        eventually(answers, START_SECONDS)
        return self

    def kill(self):
        self.server.signal_group(signal.SIGKILL)
        self.server.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @contextlib.contextmanager
    def paused(self):
        self.server.signal_group(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.signal_group(signal.SIGCONT)

    @property
    def log(self):
        return self.server.log_path.read_text(errors="replace")

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300)

    def schedulers(self):
        children = psutil.Process(self.server.process.pid).children(recursive=True)
        return [child for child in children if "scheduler" in " ".join(child.cmdline())]

    def memory(self):
        return sum(process.memory_info().rss for process in self.schedulers())

    def get(self, path):
        return requests.get(self.url + path, timeout=120)

    def post(self, path, body=None, **options):
        if key := os.environ.get("SGLANG_ADMIN_API_KEY"):  # The server has it from the same place.
            options.setdefault("headers", {"Authorization": f"Bearer {key}"})
        return requests.post(self.url + path, json=body, timeout=300, **options)

    def generate(self, prompt, count, request=None, **sampling):
        """`prompt` is token ids, or a list of such. Greedy unless `sampling` says otherwise."""
        sampling = {"temperature": 0, "max_new_tokens": count, **sampling}
        reply = self.post("/generate", {"input_ids": prompt, "sampling_params": sampling, **(request or {})})
        assert reply.ok, reply.text
        return reply.json()

    def tokens(self, prompt, count, **sampling):
        return self.generate(prompt, count, **sampling)["output_ids"]

    def statuses(self):
        return statuses_in(self.get("/server_info").json())

    def status(self):
        return self.statuses()[0]

    def total(self, name):
        return sum(status["totals"][name] for status in self.statuses())

    def accepted_from_drafters(self):
        totals = [status["totals"] for status in self.statuses()]
        return sum(each["accepted_tokens"] - each["lookup_accepted_tokens"] for each in totals)

    @contextlib.contextmanager
    def slowed(self, seconds=0.03):
        """These models are so small that `auto` rightly verifies no draft, unless each forward has a cost."""
        assert self.post("/slow_down", {"forward_sleep_time": seconds}).ok
        try:
            yield
        finally:
            self.post("/slow_down", {"forward_sleep_time": None})

    @contextlib.contextmanager
    def accepting_drafts(self):
        """Fails unless a drafter's drafts are accepted within the block."""
        accepted = self.accepted_from_drafters()
        with self.slowed() if self.status()["mode"] == "auto" else contextlib.nullcontext():
            yield
        assert self.accepted_from_drafters() > accepted, self.status()

    def usable_drafters(self):
        return min(sum(d["state"] == "up" for d in status["drafters"]) for status in self.statuses())

    def await_drafters(self, count):
        eventually(lambda: self.usable_drafters() == count)

    def retune(self, **settings):
        if "mode" in settings:
            settings["mode"] = MODES.index(settings["mode"])
        changes = {f"spectre_{name}": value for name, value in settings.items()}
        reply = self.post("/set_internal_state", {"server_args": changes})
        assert reply.ok and all(reply.json()), reply.text

    def flush(self):
        assert self.post("/flush_cache?timeout=30").ok


def assert_whole(drafter):
    """SGLang's idle check stops a server whose pool does not add up, so one that still answers is whole."""
    eventually(lambda: drafter.status()["sequences"] == 0)
    status = drafter.status()
    assert status["rows"] == status["kv_tokens"] == status["totals"]["internal_errors"] == 0
    assert len(drafter.tokens([40, 41], 2)) == 2
