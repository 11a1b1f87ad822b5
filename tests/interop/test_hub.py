"""Downloads from a mock hub on the loopback address."""

import hashlib
import http.server
import threading
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from transformer import TransformerError
from transformer.interop.hub import Repository
from transformer.loading import read_model

OLD, NEW = "0" * 40, "1" * 40
REFUSALS = {"gated": (401, "GatedRepo"), "private": (401, "RepoNotFound"), "forbidden": (403, None)}


class Hub(http.server.BaseHTTPRequestHandler):
    """Like a mirror, it has no API, and answers for a missing file with a plain 404."""

    def do_HEAD(self):
        _, _, model, _, revision, file = map(unquote, self.path.split("/"))
        commit = self.server.refs.get(revision, revision)
        contents = self.server.commits.get(commit, {}).get(file)
        if model in REFUSALS:
            self.answer(REFUSALS[model][0], {"X-Error-Code": REFUSALS[model][1]})
        elif commit not in self.server.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif contents is None:
            self.answer(404, {})
        else:
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(contents).hexdigest()}, contents)

    do_GET = do_HEAD

    def answer(self, status, headers, contents=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(contents))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(contents)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {OLD: files | {"generation_config.json": b'{"num_beams": 2}'}, NEW: files}
        server.refs = {"main": NEW, "v1.0": OLD, "refs/pr/3": OLD}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_each_revision_is_downloaded_and_then_works_offline(hub, monkeypatch):
    beams = {"": 4, "@v1.0": 2, "@refs/pr/3": 2, f"@{OLD}": 2}
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert {end: read_model(f"example/model{end}").generation_config.options["beam"] for end in beams} == beams


def test_a_branch_that_moves_during_a_download_is_not_followed(hub):
    repository = Repository("example/model")
    repository.require("config.json")
    hub.refs["main"] = OLD
    assert repository.require("generation_config.json").read_bytes() == hub.commits[NEW]["generation_config.json"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("example/gated", "is gated.*HF_TOKEN"),
        ("example/private", "private.*HF_TOKEN"),
        ("example/forbidden", "refuses.*HF_TOKEN"),
        ("example/model@v2", "no such branch, tag or commit"),
        ("example/model@", "no such model folder"),
        ("example/a--b", "not a name"),
    ],
)
def test_a_refusal_comes_with_advice(hub, name, advice):
    with pytest.raises(TransformerError, match=f"{name}: .*{advice}"):
        read_model(name)


def test_no_network_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TransformerError, match="network"):
        read_model("example/never-downloaded")
