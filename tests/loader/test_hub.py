"""Finding a model, against a small hub on loopback."""

import hashlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from qwlab.errors import CheckpointError, DownloadError
from qwlab.loader import hub
from qwlab.loader.files import INDEX
from qwlab.loader.hub import locate
from qwlab.loader.lora import read_adapter

COMMIT, TAGGED = "1" * 40, "7" * 40
NEEDED = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"}
OTHERS = {"README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "trainer_state.json"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0]
        server.answering.wait()
        body, commit = {}, None
        if "/tree/" in name:
            body = [{"type": "file", "path": file, "size": 2, "oid": digest(file)} for file in server.files]
            for file in body:
                file["size"] = len(json.dumps(server.contents.get(file["path"], {})))
        elif name.startswith("/api/"):
            files = [{"rfilename": file} for file in server.files]
            body = {"id": "some/model", "sha": self.commit(name.partition("/revision/")[2]), "siblings": files}
        else:
            commit = self.commit(name.partition("/resolve/")[2].partition("/")[0])
            body = server.contents.get(name.rpartition("/")[2], {})
        data = json.dumps(body).encode()
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", digest(name.rpartition("/")[2]))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def commit(self, revision):
        return next(self.server.commits) if revision in ("", "main") else {"v1": TAGGED}.get(revision, revision)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.status, server.answering = NEEDED | OTHERS, 200, threading.Event()
        server.answering.set()
        server.commits, server.contents = itertools.repeat(COMMIT), {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_only_the_needed_files_are_downloaded(server):
    assert names(locate("some/model", weights=False)) == {"config.json", "generation_config.json"}
    assert names(locate("some/model")) == NEEDED


def test_a_model_that_changes_during_its_download_comes_from_one_commit(server):
    server.commits = (f"{number:040}" for number in itertools.count())
    first, second = locate("some/model"), locate("some/model")
    assert first != second and names(first) == names(second) == NEEDED


def test_a_cached_model_needs_no_hub(server, monkeypatch):
    folder = locate("some/model")
    server.status = 503
    assert locate("some/model") == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("some/model") == folder


def test_a_plan_after_a_new_commit_does_not_hide_the_cached_weights(server):
    folder = locate("some/model")
    server.commits = itertools.repeat("2" * 40)
    assert locate("some/model", weights=False) != folder
    server.status = 503
    assert locate("some/model") == folder


@pytest.mark.parametrize("revision", ["v1", TAGGED])
def test_a_revision_can_be_pinned_and_is_never_swapped_for_another(server, revision):
    newest, pinned = locate("some/model"), locate(f"some/model@{revision}")
    assert (pinned.name, names(pinned)) == (TAGGED, NEEDED)
    server.status = 503
    assert (locate("some/model"), locate(f"some/model@{revision}")) == (newest, pinned)
    with pytest.raises(DownloadError, match="some/model@v2"):
        locate("some/model@v2")


def test_the_index_decides_what_is_downloaded(server):
    shards = {"a": "model-1.safetensors", "mtp.a": "mtp.safetensors"}
    server.files, server.contents = {*NEEDED, INDEX, *shards.values()}, {INDEX: {"weight_map": shards}}
    assert names(locate("some/model")) == server.files - {"model.safetensors"}


def test_cached_configs_do_not_pass_for_weights(server):
    folder = locate("some/model", weights=False)
    server.status = 503
    assert locate("some/model", weights=False) == folder
    with pytest.raises(DownloadError, match="some/model"):
        locate("some/model")


def test_a_download_that_was_cut_short_does_not_pass_for_a_model(server):
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    server.files, server.contents = {"config.json", INDEX, *shards.values()}, {INDEX: {"weight_map": shards}}
    folder = locate("some/model")
    server.status = 503
    assert locate("some/model") == folder
    (folder / shards["b"]).unlink()
    with pytest.raises(DownloadError, match="some/model"):
        locate("some/model")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_explained(server, status):
    server.status = status
    with pytest.raises(DownloadError, match=f"{status}.*HF_TOKEN"):
        locate("some/model")


def test_a_silent_hub_fails_soon(server, monkeypatch):
    monkeypatch.setattr(hub, "ANSWER_TIMEOUT_S", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    server.answering.clear()
    start = time.monotonic()
    with pytest.raises(DownloadError, match="Timeout"):
        locate("some/model")
    assert time.monotonic() - start < 5


@pytest.mark.parametrize(
    ("files", "named"),
    [({"config.json", "pytorch_model.bin"}, "pickled"), ({"a.gguf"}, "GGUF"), ({"model.safetensors"}, "config.json")],
)
def test_other_formats_are_named(server, tmp_path, files, named):
    server.files = files
    for name in files:
        (tmp_path / name).write_text("{}")
    for model in ("some/model", str(tmp_path)):
        with pytest.raises(CheckpointError, match=named):
            locate(model)


@pytest.mark.parametrize(
    "model", ["", "./absent", "~/absent", "absent", "a/b/c", "/absent/model", "some/model.gguf", "a/b:../c.gguf"]
)
def test_a_path_that_is_not_there_is_not_a_download(server, model):
    with pytest.raises(CheckpointError) as raised:
        locate(model)
    assert not isinstance(raised.value, DownloadError)


@pytest.mark.parametrize("name", ["out/a--b", "out/a..b", "out/a.git", "out/a-", "out/" + "a" * 97, "out/a--b:m.gguf"])
def test_a_name_that_the_hub_does_not_allow_is_a_missing_path(server, name):
    for find in (locate, lambda path: read_adapter(path, None, None)):
        with pytest.raises(CheckpointError, match="There is no"):
            find(name)


def test_a_folder_that_may_not_be_entered_is_named(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="Permission denied"):
        patch.setattr("os.listdir", refuse)  # no mode keeps root out
        locate(str(tmp_path))


PARTS = ["Q4/m-00001-of-00002.gguf", "Q4/m-00002-of-00002.gguf"]


@pytest.mark.parametrize("wanted", [["m-Q8_0.gguf"], PARTS])
def test_only_the_named_gguf_file_is_downloaded_and_then_needs_no_hub(server, wanted):
    server.files, model = {"m-Q8_0.gguf", "m-Q2_K.gguf", "config.json", *PARTS}, f"some/model:{wanted[-1]}"
    with pytest.raises(CheckpointError, match="needs the file itself"):
        locate(model, weights=False)
    path = locate(model)
    (root,) = (folder for folder in path.parents if folder.name == COMMIT)
    assert path == root / wanted[0]
    assert sorted(str(file.relative_to(root)) for file in root.rglob("*.*")) == wanted
    assert locate(model, weights=False) == path
    server.status = 503
    assert locate(model) == path
    with pytest.raises(DownloadError, match="some/model.*503"):
        locate("some/model:m-Q2_K.gguf")


@pytest.mark.parametrize("model", ["some/model", "some/model:m-Q9.gguf"])
@pytest.mark.parametrize("weights", [True, False])
def test_a_repositorys_gguf_files_are_listed(server, model, weights):
    server.files = {"m-Q8_0.gguf", *PARTS}
    with pytest.raises(CheckpointError, match=f"as in some/model:{PARTS[0]}: {PARTS[0]}, m-Q8_0.gguf"):
        locate(model, weights=weights)


def test_a_folder_is_used_as_it_is(tmp_path):
    for name in NEEDED:
        (tmp_path / name).write_text("{}")
    assert locate(str(tmp_path)) == tmp_path
    with pytest.raises(CheckpointError, match="is a file"):
        locate(str(tmp_path / "model.safetensors"))


def test_a_relative_path_is_made_absolute(tmp_path, monkeypatch):
    for name in (*NEEDED, "m.gguf"):
        (tmp_path / name).write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert (locate("."), locate("m.gguf")) == (tmp_path, tmp_path / "m.gguf")
