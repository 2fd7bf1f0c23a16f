"""The hub's client against a stand-in on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import nnjax
from tests.pretrained.examples import example

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch, request):
    """Serves one model as some/model, and records the files that are asked for."""
    example("gpt2").export(tmp_path / "model")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()} | {"pytorch_model.bin": b"."}
    files |= request.param
    listing = [{"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in files.items()]
    pages = {f"/some/model/resolve/{COMMIT}/{name}": content for name, content in files.items()}
    pages["/api/models/some/model/revision/main"] = json.dumps({"id": "some/model", "sha": COMMIT}).encode()
    pages[f"/api/models/some/model/tree/{COMMIT}"] = json.dumps(listing).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if page else 404)
            self.send_header("Content-Length", len(page))
            self.send_header("ETag", hashlib.sha1(page).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(page * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            server.asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # as set for some mirrors
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("hub", "unknown"), [({}, None), ({"special_tokens_map.json": b'{"unk_token": "e"}'}, "e")], indirect=["hub"]
)
def test_a_model_is_downloaded_without_its_pickle_and_then_opens_offline(hub, unknown, caplog):
    assert nnjax.load("some/model").model.config.d_model == 8
    assert not caplog.records
    assert any(path.endswith(".safetensors") for path in hub.asked)
    assert not any(path.endswith(".bin") for path in hub.asked)
    with pytest.raises(FileNotFoundError, match="'some/other' is neither a folder nor a model"):
        nnjax.load("some/other")

    hub.shutdown()
    hub.server_close()
    loaded = nnjax.load("some/model")
    assert (loaded.end_tokens, loaded.tokenizer.special_tokens.get("unk_token")) == ((10,), unknown)
    with pytest.raises(ConnectionError, match="Check the name and the network"):
        nnjax.load("some/other")
