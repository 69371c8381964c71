"""The hub's real client, against a mirror on loopback that serves files by name and lists none."""

import hashlib
import http.server
import json
import threading

import numpy as np
import pytest
from huggingface_hub import constants

from swe17_jax.errors import InputError
from swe17_jax.model import load_model
from swe17_jax.model.hf import export, hub
from tests.support.checkpoints import byte_tokenizer_files, settings, write_tiny_model

NAME = "someone/tiny"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.removeprefix(f"/{NAME}/resolve/main/")
            server.asked.append(name)
            path = server.folder / name
            self.data = path.read_bytes() if "/" not in name and path.is_file() else b""
            self.send_response(server.refusals.get(name, 200 if self.data else 404))
            self.send_header("Content-Length", len(self.data))
            if self.data:
                self.send_header("ETag", hashlib.sha256(self.data).hexdigest())
                self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.refusals = tmp_path / "served", [], {}
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_loads_by_name_and_then_offline(mirror, monkeypatch, sharded):
    if sharded:
        monkeypatch.setattr(export, "ONE_FILE", 0)
    write_tiny_model(mirror.folder, files=byte_tokenizer_files())
    assert (mirror.folder / "model.safetensors").exists() != sharded
    tokens = np.arange(8)[None]
    expected = load_model(mirror.folder).logits(tokens)
    assert np.array_equal(load_model(NAME).logits(tokens), expected)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(load_model(NAME).logits(tokens), expected)
    assert hub.read_files(NAME) == hub.read_files(mirror.folder)


def test_a_file_that_is_refused_does_not_pass_for_one_that_is_absent(mirror):
    write_tiny_model(mirror.folder, files=byte_tokenizer_files())
    mirror.refusals["chat_template.jinja"] = 403
    with pytest.raises(InputError, match=r"did not serve its chat_template\.jinja"):
        hub.read_files(NAME)


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(mirror):
    write_tiny_model(mirror.folder)
    (mirror.folder / "config.json").write_text(json.dumps(settings(model_type="mamba")))
    with pytest.raises(InputError, match="mamba"):
        load_model(NAME)
    assert mirror.asked and not any("safetensors" in name for name in mirror.asked)
