"""Fetching from a loopback stand-in for the Hugging Face hub."""

import hashlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from spectre.bench.data import DataError, load

MATH, MRCR = "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be", "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d"
MATH_FILES = "/datasets/HuggingFaceH4/MATH-500/resolve"
FILES = {
    f"{MATH_FILES}/main/test.jsonl": b'{"problem": "1+2"}\n',
    f"{MATH_FILES}/{MATH}/test.jsonl": b'{"problem": "1+1", "unique_id": "sum"}\n',
    **{
        f"/datasets/openai/mrcr/resolve/{MRCR}/{n}needle/{n}needle_{part}.parquet": (
            b'{"prompt": [{"role": "user", "content": "%d.%d"}]}' % (n, part)
        )
        for n in (2, 4, 8)
        for part in (0, 1)
    },
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = FILES.get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header(
            "X-Repo-Commit", self.path.partition("/resolve/")[2].split("/")[0].replace("main", "a" * 40)
        )
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FILES.get(self.path, b""))

    def log_message(self, *args):
        pass


@pytest.fixture
def stop_hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), HubHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # The client reads HF_ENDPOINT and its other settings once, at import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    resolve = socket.getaddrinfo

    def resolve_stand_in_only(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"the client went to {host}:{port}, not to the stand-in")
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_stand_in_only)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_the_pinned_revision_is_downloaded_and_reused_offline(stop_hub):
    online = load("math500", count=5)
    assert [request.id for request in online.requests] == ["sum"]
    stop_hub()
    assert load("math500", count=5) == online


def test_every_file_of_a_data_set_is_fetched(stop_hub):
    contents = [request.messages[0]["content"] for request in load("mrcr", count=9).requests]
    assert contents == ["2.0", "2.1", "4.0", "4.1", "8.0", "8.1"]


def test_an_unreachable_hub_is_reported_without_retries(stop_hub):
    stop_hub()
    started = time.monotonic()
    with pytest.raises(DataError, match=r"offline.*data\.zip.*zai-org/LongBench.*--dataset-path"):
        load("longbench", count=5)
    assert time.monotonic() - started < 5


def test_offline_mode_is_named(stop_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        load("math500", count=5)


def test_a_hub_that_lacks_the_data_set_is_reported(stop_hub):
    with pytest.raises(DataError, match=r"HTTP 404.*--dataset-path"):
        load("gsm8k", count=5)


def test_spec_bench_says_where_to_get_it(stop_hub):
    with pytest.raises(DataError, match=r"question\.jsonl.*--dataset-path"):
        load("spec-bench", count=5)
