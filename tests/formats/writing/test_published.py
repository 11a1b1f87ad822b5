"""Whole documents, translated by t5-small with no flag but its prefix."""

import shutil
import subprocess

import polib
import pytest

from tests.support.markdown import skeleton
from tests.support.runs import ROOT

pytestmark = pytest.mark.peers


@pytest.fixture
def translate(cli, tmp_path):
    def translate(path):
        model = "--model", "google-t5/t5-small", "--prefix", "translate English to German: ", "--devices", 1
        assert cli("decode", *model, "--input", path, "--output", tmp_path / path.name)[0] == 0
        return tmp_path / path.name

    return translate


def test_the_readme_keeps_every_code_block_link_target_and_table(translate):
    source, found = (path.read_text("utf-8") for path in (ROOT / "README.md", translate(ROOT / "README.md")))
    assert skeleton(found) == skeleton(source)
    assert found.count(" und ") > 5 * found.count(" and ")


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="It needs gettext's msgfmt.")
@pytest.mark.parametrize("name", ["placeholders.po", "wrapped.po"])
def test_msgfmt_accepts_a_translated_catalogue(translate, tmp_path, name):
    path = translate(ROOT / "tests/small" / name)
    assert all(message.msgstr or all(message.msgstr_plural.values()) for message in polib.pofile(str(path)))
    subprocess.run(["msgfmt", "--check", "--use-fuzzy", "-o", tmp_path / "a.mo", path], check=True)
