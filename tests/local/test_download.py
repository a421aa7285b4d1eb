"""Fetching, against a loopback hub, and the one line that each failure gives."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from perdure.models import Local, ModelError
from perdure.types.errors import ConfigError
from tests.local.conftest import ask, fake_files, question

# In a process of its own, since the hub's client reads its settings when it is imported.
FETCH = """
import sys
from perdure.models import ModelError
from perdure.models.local.download import download
from perdure.models.local.job import Job
try:
    print(download(sys.argv[1], Job()))
except ModelError as error:
    sys.exit(str(error))
"""
MODELS = {
    "acme/chat": fake_files(**{"pytorch_model.bin": "unwanted"}),
    "acme/base": fake_files(**{"tokenizer_config.json": "{}"}),
    "acme/gguf": {"chat.gguf": b"GGUF"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := urlsplit(self.path).path)
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        if (files := MODELS.get(f"{owner}/{model}")) is None:
            status, code = {"gated": (403, "GatedRepo"), "broken": (400, "Bad")}.get(model, (404, "RepoNotFound"))
            return self.answer(b"{}", status, {"X-Error-Code": code})
        if not rest:
            return self.answer(json.dumps({"id": f"{owner}/{model}"}).encode())
        if rest[0] == "tree":
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.answer(json.dumps(listing).encode())
        data = files[rest[-1]]
        return self.answer(data, 200, {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(name):
    return subprocess.run([sys.executable, "-c", FETCH, name], capture_output=True, text=True, timeout=100)


def test_a_download_says_its_size_and_happens_once(hub):
    first = fetch("acme/chat")
    assert first.stderr == "Downloading acme/chat (3 MB), once only.\n"
    assert sorted(os.listdir(first.stdout.strip())) == sorted(fake_files())

    hub.paths.clear()
    second = fetch("acme/chat")
    assert (second.stdout, second.stderr, hub.paths) == (first.stdout, "", [])


def test_a_terminal_gets_a_bar(hub):
    pexpect = pytest.importorskip("pexpect")
    child = pexpect.spawn(sys.executable, ["-c", FETCH, "acme/chat"], env={**os.environ, "TERM": "xterm"}, timeout=100)
    shown = child.read().decode()
    child.close()
    assert "━" in shown
    assert "3.0/3.0 MB" in shown


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("acme/absent", "does not offer it (HTTP 404). Check the name"),
        ("acme/gated", "Accept its terms"),
        ("acme/broken", "HTTP 400"),
        ("acme/gguf", "GGUF format"),
        ("two words", "OWNER/MODEL"),
    ],
)
def test_a_model_that_cannot_be_had_gives_one_line(hub, name, complaint):
    [line] = fetch(name).stderr.splitlines()
    assert complaint in line


def test_a_model_that_cannot_chat_is_refused_before_its_weights_are_fetched(hub):
    assert fetch("acme/base").stderr.endswith("has no chat template. Name an instruction-tuned model.\n")
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_no_network_gives_one_line(hub, monkeypatch):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        [line] = fetch("acme/chat").stderr.splitlines()
    assert "Check the network connection" in line


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    [line] = fetch("acme/chat").stderr.splitlines()
    assert "HF_HUB_OFFLINE" in line
    assert hub.paths == []


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (None, "There is no model folder at"),
        ({"tokenizer.json": None}, "it has no tokenizer.json"),
        ({"model.safetensors": None, "chat.gguf": ""}, "GGUF format"),
        ({"tokenizer_config.json": "{"}, "is not valid JSON"),
        ({"tokenizer_config.json": '{"chat_template": "{% if"}'}, "chat template of .* cannot be read"),
        ({"model.safetensors.index.json": '{"weight_map": {"w": "model-2-of-2.safetensors"}}'}, "is incomplete"),
        ({}, "Cannot load"),
    ],
)
async def test_a_bad_folder_gives_one_line(tmp_path, changes, complaint):
    folder = tmp_path / "model"
    if changes is not None:
        folder.mkdir()
        for name, data in fake_files(**changes).items():
            (folder / name).write_bytes(data)
    with pytest.raises(ModelError, match=complaint) as caught:
        await ask(Local(folder), question("Hello"))
    assert "\n" not in str(caught.value)
    assert not caught.value.retryable


async def test_a_missing_extra_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(ConfigError, match=r"pip install 'perdure\[local\]'"):
        await Local("acme/chat").load()


@pytest.mark.parametrize(
    "options", [{"name": " "}, {"quantisation": "Q1"}, {"temperature": -1}, {"context_window": 0}], ids=str
)
def test_bad_settings_are_refused_at_once(options):
    with pytest.raises(ConfigError):
        Local(**options)
