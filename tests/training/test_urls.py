"""A URL's query and password may be keys, so a run neither shows nor stores them."""

import functools
import http.server
import json
import threading

import pytest

from tests.support.runs import SMALL, add_fake_checkpoint, flags, write_corpus, write_lines


@pytest.fixture
def url(tmp_path):
    """Returns the URL of a file on a local server, which refuses a request that has no signature."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if "?sig=SECRET" in self.path else self.send_error(403)

        def log_message(self, *_):
            pass

    write_corpus(tmp_path, 40)
    for name, lines in {"a.en": ["Yes."], "a.zh": ["是。"]}.items():
        write_lines(tmp_path / name, lines)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda name, key: f"http://me:SECRET@127.0.0.1:{server.server_port}/{name}?sig=SECRET{key}"
        server.shutdown()


@pytest.mark.parametrize("as_table", [False, True])
def test_a_secret_is_never_shown_or_stored_and_a_new_one_resumes_the_run(url, cli, tmp_path, as_table):
    out = tmp_path / "run"

    def start(*arguments):
        status, stdout, stderr = cli("train", "--out", out, "--prepare-only", *arguments)
        stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
        assert b"SECRET" not in stored + (stdout + stderr).encode()
        return status, stderr

    def files(key):
        table = write_lines(tmp_path / "a.toml", ["[[corpus]]", f"train = {json.dumps(url('train.tsv', key))}"])
        train = ("--config", table) if as_table else ("--train", url("train.tsv", key))
        valid = url("valid.tsv", key), f"two={url('a.en', key)},{url('a.zh', key)}"
        return *train, "--valid", *valid, "--exclude", url("a.en", key)

    assert start("--train", url("absent.tsv", 1))[0] == 2
    assert start(*flags(SMALL), *files(1))[0] == 0
    add_fake_checkpoint(out)
    status, stderr = start(*files(2))
    assert (status, "Reusing the prepared data" in stderr) == (0, True)
    status, stderr = start()
    assert (status, "again. A run doesn't store a URL's query" in stderr) == (2, True)
