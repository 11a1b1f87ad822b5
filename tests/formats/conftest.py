from pathlib import Path

import pytest


@pytest.fixture
def save(tmp_path):
    def save(name, contents):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return str(tmp_path / name)

    return save


@pytest.fixture
def sample():
    return lambda name: str(Path(__file__).with_name("samples") / name)


@pytest.fixture
def small():
    return lambda name: str(Path(__file__).parents[1] / "small" / name)
