"""Checkpoints by name, from a stand-in for the Hub that serves one folder to the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from relax_blas.frontends.errors import ModelError
from relax_blas.generation.checkpoint_files import locate
from relax_blas.generation.checkpoints import load_model, load_tokenizer
from support import checkpoint_formats as formats
from support import language_models as lm

NAME, COMMIT = "owner/tiny", "1" * 40
INDEX = "model.safetensors.index.json"


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = files_in(self.server.folder), unquote(urlsplit(self.path).path)
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "/resolve/" in path:
            body = files[path.split("/", 5)[5]]
        elif "/tree/" in path:
            entries = [{"path": x, "oid": ids[x], "size": len(files[x])} for x in files]
            body = json.dumps([{"type": "file"} | entry for entry in entries]).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder that the Hub has as `NAME`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.folder, address = tmp_path / "published", f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.folder
        server.shutdown()


def test_the_shards_that_the_index_names_are_fetched_and_no_others(published):
    model = lm.build("llama")
    lm.save(model, published, max_shard_size="20KB")
    index = (published / INDEX).read_text()
    (published / INDEX).write_text(index.replace('"model-0', '"parts/[a]-0'))
    (published / "parts").mkdir()
    for shard in published.glob("model-0*"):
        shard.rename(published / shard.name.replace("model-0", "parts/[a]-0"))
    needed = files_in(published)
    (published / "model.fp16.safetensors").write_text("another copy")
    assert files_in(locate(NAME)) == needed
    formats.assert_same_weights(load_model(locate(NAME), None), model)


def test_offline_the_cache_needs_only_what_transformers_fetches(published, monkeypatch):
    model = lm.build("llama")
    lm.save(model, published)
    extras = ["results.json", "LICENSE.txt"]
    for name in extras:
        (published / name).write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns=extras)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = locate(NAME)
    formats.assert_same_weights(load_model(folder, None), model)
    assert load_tokenizer(folder).encode("ab") == lm.byte_tokenizer().encode("ab")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"model\.safetensors (are missing|of owner/tiny)"):
        load_model(locate(NAME), None)
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        locate("owner/other")


def test_an_adapter_is_fetched_or_refused(published):
    lm.save(lm.build("llama"), published)
    (published / "adapter_model.safetensors").write_text("factors")
    (published / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": NAME}))
    assert files_in(locate(NAME)) == files_in(published)
    with pytest.raises(ModelError, match=f"owner/copy has an adapter .* another model, {NAME}"):
        locate("owner/copy")
