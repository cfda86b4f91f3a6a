"""Stands in for `python -m sglang.launch_server` and `llama-server`, with no model behind it.

A model's name selects a fault: "broken" dies at start-up and "slow" never gets ready.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from spectre.settings import MODES

TOKENS_PER_CHUNK = {"plain": 1, "parallel": 2}


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0, role=None, step_seconds=0.002, api_key=None, word="w"):
        super().__init__(("127.0.0.1", port), Handler)
        self.role, self.step_seconds, self.api_key, self.word = role, step_seconds, api_key, word
        self.mode = "auto" if role == "target" else "plain"
        self.rounds = dict.fromkeys(("plain", "serial", "ordinary", "parallel"), 0)
        self.totals = dict.fromkeys(
            (
                "sequence_rounds",
                "committed_tokens",
                "drafted_rounds",
                "accepted_tokens",
                "lookaheads",
                "rollbacks",
            ),
            0,
        )
        self.requests, self.in_flight, self.most_in_flight = [], 0, 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def count_round(self, tokens):
        with self.lock:
            self.rounds[self.mode if self.mode in self.rounds else "ordinary"] += 1
            for name, amount in zip(self.totals, (1, tokens, 1, tokens - 1, 2, 1), strict=True):
                self.totals[name] += amount

    def state(self):
        if self.role != "target":
            return {"spectre": {"role": "draft", "sequences": 0}} if self.role else {}
        live = {"draft_step_seconds": 0.04, "verify_seconds": 0.4, "r_star": None}
        drafters = [{"address": "127.0.0.1:1", "state": "up"}]
        status = {"rounds": self.rounds, "totals": self.totals, "live": live, "drafters": drafters}
        return {"spectre": {"role": "target", **status}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def is_refused(self):
        refused = self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}"
        if refused:
            self.answer({"error": "Unauthorized"}, 401)
        return refused

    def do_GET(self):
        if self.path in ("/ready", "/health"):
            self.answer("")
        elif self.is_refused():
            return
        elif self.path == "/v1/models":
            self.answer({"data": [{"id": "mock"}]})
        elif self.path == "/server_info":
            self.answer({"tp_size": 2, "device": "cuda", "internal_states": [self.server.state()]})
        else:
            self.answer({}, 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_refused():
            return
        self.server.requests.append((self.path, body))
        if self.path == "/set_internal_state":
            record(event="retune", role=self.server.role, settings=body["server_args"])
            if "spectre_mode" in body["server_args"]:
                self.server.mode = MODES[body["server_args"]["spectre_mode"]]
            self.answer([True])
        elif self.path == "/v1/chat/completions":
            self.send_response(200)
            self.end_headers()
            self.stream(body)
        else:
            self.answer("Cache flushed.")

    def event(self, body):
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def stream(self, body):
        server, total = self.server, body["max_tokens"]
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        if body["messages"][-1]["content"] == "fail":
            self.event({"error": {"message": "out of memory"}})
            return
        with server.lock:
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        sent = 0
        while sent < total:
            time.sleep(server.step_seconds)
            tokens = min(TOKENS_PER_CHUNK.get(server.mode, 3), total - sent) if sent else 1
            if sent:
                server.count_round(tokens)
            self.event({"choices": [{"delta": {"content": f"{server.word} " * tokens}}]})
            sent += tokens
        with server.lock:
            server.in_flight -= 1
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        self.event({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": total}})
        self.wfile.write(b"data: [DONE]\n\n")


def record(**event):
    if path := os.environ.get("MOCK_EVENTS"):
        with open(path, "a") as events:
            events.write(json.dumps(event) + "\n")


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model-path", "--model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--spectre-role")
    parser.add_argument("--speculative-algorithm")
    args, _ = parser.parse_known_args()
    role = "target" if args.speculative_algorithm == "SPECTRE" else args.spectre_role
    # Like SGLang's scheduler, this child outlives its parent unless the whole group is stopped.
    child = subprocess.Popen(["sleep", "120"])
    record(
        event="start",
        role=role,
        argv=sys.argv[1:],
        pids=[os.getpid(), child.pid],
        cores=sorted(os.sched_getaffinity(0)),
        threads=os.environ.get("OMP_NUM_THREADS"),
    )
    if Path(args.model_path).name == "broken":
        print("Traceback (most recent call last):\n  raise error\nValueError: no such model")
        sys.exit("[12:00:00] Received sigquit from a child process. It usually means the child failed.")
    if args.model_path == "slow":
        time.sleep(120)
    MockServer(args.port, role).serve_forever()


if __name__ == "__main__":
    main()
