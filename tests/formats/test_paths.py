"""Listing folders and patterns, on a disk and through fsspec."""

import fsspec
import pytest

from transformer import TransformerError
from transformer.formats.paths import list_files

ORDERED = ["B.txt", "a/part-2.txt", "a/part-10.txt", "a-b.txt", "z.txt", "é.txt"]
HIDDEN = [".gitattributes", ".cache/x.txt", "a/._part-2.txt", "a/_SUCCESS", "__MACOSX/z.txt", "z.txt~"]


@pytest.fixture(params=["", "file://", "memory://"])
def folder(request, tmp_path):
    root = f"{request.param}{tmp_path}/.store/set"
    for name in [*reversed(ORDERED), *HIDDEN]:
        with fsspec.open(f"{root}/{name}", "w") as file:
            file.write(name)
    return root


@pytest.mark.parametrize("ending", ["", "/", "/*", "/**", "/**/*.txt"])
def test_a_folder_and_its_patterns_give_the_visible_files_in_one_order(folder, ending):
    assert list_files([folder + ending]) == [f"{folder}/{name}" for name in ORDERED]


def test_a_file_that_is_named_twice_is_listed_once(folder):
    files = [f"{folder}/{name}" for name in ORDERED[1:3]]
    assert list_files([files[1], f"{folder}/a", f"{folder}/a/part-[0-9].txt"]) == files


def test_a_pattern_must_match(folder):
    with pytest.raises(TransformerError, match=r"\*\.csv: no file matches"):
        list_files([f"{folder}/*.csv"])


def test_a_name_or_a_query_with_wildcards_is_no_pattern(tmp_path):
    (tmp_path / "a[1].tsv").touch()
    for path in (str(tmp_path / "a[1].tsv"), "http://127.0.0.1:9/a.tsv?name=*"):
        assert list_files([path]) == [path]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    for name in ("set", "blobs"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs/a.tsv").touch()
    (tmp_path / "set/data").symlink_to("../blobs")
    (tmp_path / "set/again").symlink_to(".")
    assert list_files([str(tmp_path / "set")]) == [str(tmp_path / "set/data/a.tsv")]
