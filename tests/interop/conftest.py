import pytest

from tests.support.marian import small_model
from transformer.interop import huggingface_export


@pytest.fixture(scope="session")
def stored():
    return small_model()


@pytest.fixture
def folder(stored, tmp_path):
    (tmp_path / "marian").mkdir()
    huggingface_export.write(stored, tmp_path / "marian")
    return tmp_path / "marian"
