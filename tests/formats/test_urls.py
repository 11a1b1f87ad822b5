import functools
import gzip
import http.server
import threading
import zipfile

import pytest

from transformer import TransformerError
from transformer.formats.detect import read_pairs

pytest.importorskip("aiohttp")


class Handler(http.server.SimpleHTTPRequestHandler):
    """Like its base class, it doesn't support range requests."""

    def send_head(self):
        return self.send_error(403) if "expired" in self.path else super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path):
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # The client hangs up in the middle of a long answer.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "ending", "contents"),
    [
        ("a.tsv.gz", "?sig=1", gzip.compress(b"a\tb\n")),
        ("a.csv", "?from=x/b.json#top", b"a,b\n"),
        ("get.php", "?file=a.csv", b"a,b\n"),
    ],
    ids=["query", "suffix in the query", "script"],
)
def test_the_suffix_comes_from_the_urls_path(save, site, name, ending, contents):
    save(name, contents)
    assert list(read_pairs([site + name + ending]).rows) == [("a", "b")]


@pytest.mark.parametrize("name", ["a.tsv", "a.zip"])
def test_a_server_without_range_requests(save, site, tmp_path, name):
    path = save("a.tsv", ("a" * 50_000 + "\tb\n") * 150)  # More than fsspec asks for at once.
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.tsv")
    with pytest.raises(TransformerError, match=f"{name}: .*range requests.*Download"):
        list(read_pairs([site + name]).rows)


@pytest.mark.parametrize(("name", "cause"), [("absent.tsv", "no such file"), ("expired.tsv", "403")])
def test_a_refusal_is_a_plain_error(site, name, cause):
    with pytest.raises(TransformerError, match=f"{name}: .*{cause}"):
        list(read_pairs([site + name]).rows)


@pytest.mark.parametrize("name", ["absent.tsv", "expired.tsv", "one.tsv", "bad.jsonl", "bad.zip", "bad.xlsx", "bad.po"])
def test_no_message_shows_a_query_or_a_password(save, site, name):
    for each in ("one.tsv", "bad.jsonl", "bad.zip", "bad.xlsx", "bad.po"):
        save(each, "One line.\n")
    with pytest.raises(TransformerError, match=name) as caught:
        list(read_pairs([site.replace("//", "//ann:SECRET@") + name + "?sig=SECRET"]).rows)
    assert "SECRET" not in str(caught.value)


def test_decoding_neither_prints_nor_stores_a_query(save, site, cli, run_folder, model, monkeypatch, tmp_path):
    monkeypatch.setattr("transformer.cli.flags.ModelFlags.load", lambda *_: model)
    monkeypatch.setattr(model.device_model, "free_stored_params", lambda: None)  # Other tests share the model.
    save("a.csv", "id,text\n1,I draw maps.\n2,\n")
    files = "--input", site + "a.csv?sig=SECRET", "--output", tmp_path / "b.csv"
    status, _, stderr = cli("decode", "--model", run_folder, *files, "--resume")
    assert (status, "a.csv" in stderr, "SECRET" in stderr) == (0, True, False)
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.iterdir())
