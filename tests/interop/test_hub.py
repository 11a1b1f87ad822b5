"""Downloads from a mock hub on the loopback address."""

import hashlib
import http.server
import threading
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support import t5
from transformer import TransformerError
from transformer.interop.hub import Repository
from transformer.loading import read_model

OLD, NEW = "0" * 40, "1" * 40
REFUSALS = {"gated": (401, "GatedRepo"), "private": (401, "RepoNotFound"), "forbidden": (403, None)}


class Hub(http.server.BaseHTTPRequestHandler):
    """Like a mirror, it has no API, and answers for a missing file with a plain 404."""

    def do_HEAD(self):
        _, _, model, _, revision, file = map(unquote, self.path.split("/"))
        self.server.asked.append(file)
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
        server.asked = []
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
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "our cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_each_revision_is_downloaded_and_then_works_offline(hub, monkeypatch):
    beams = {"": 4, "@v1.0": 2, "@refs/pr/3": 2, f"@{OLD}": 2}
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert {end: read_model(f"example/model{end}").generation_config.options["beam"] for end in beams} == beams


@pytest.fixture
def partly_cached(hub):
    """Another tool has downloaded everything but generation_config.json."""
    hub.refs["main"] = OLD
    for file in hub.commits[OLD].keys() - {"generation_config.json"}:
        hf_hub_download("example/model", file)
    hub.asked.clear()
    return hub


def beam():
    return read_model("example/model").generation_config.options.get("beam")


def test_small_files_that_the_cache_lacks_are_asked_for_once(partly_cached, capfd):
    assert beam() == 2
    partly_cached.asked.clear()
    assert (beam(), partly_cached.asked, "Warning" in capfd.readouterr().err) == (2, [], False)


def test_a_model_with_no_generation_config_works_offline_without_a_warning(hub, monkeypatch, capfd):
    del hub.commits[NEW]["generation_config.json"]
    assert beam() is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (beam(), "Warning" in capfd.readouterr().err) == (None, False)


def test_a_hub_that_fails_is_tried_once_and_nothing_is_taken_to_be_absent(partly_cached, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setitem(partly_cached.commits, OLD, {})  # This is how a mirror answers for a model that it lacks.
        assert (beam(), partly_cached.asked) == (None, ["config.json"])
    assert "generation_config.json isn't in the cache" in capfd.readouterr().err
    assert beam() == 2


def test_a_file_that_one_mirror_lacks_is_asked_for_at_another(partly_cached, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(partly_cached.commits[OLD], "generation_config.json")
        assert beam() is None
    other = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace("{repo_id}", "mirror/model")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", other)
    assert beam() == 2


def test_the_choice_of_tokenizer_file_does_not_depend_on_the_cache(hub, tmp_path):
    (folder := tmp_path / "t5").mkdir()
    t5.write_folder(folder)
    hub.commits[NEW] = {path.name: path.read_bytes() for path in folder.iterdir()} | {"spiece.model": b"unused"}
    for file in hub.commits[NEW].keys() - {"tokenizer.json"}:
        hf_hub_download("example/model", file)
    assert read_model("example/model").tokenizer.files["tokenizer.json"] == hub.commits[NEW]["tokenizer.json"]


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
