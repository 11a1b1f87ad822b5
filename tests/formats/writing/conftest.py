import pytest

from tests.support.keeping import keep_format_output


@pytest.fixture
def keep(tmp_path):
    """Return a function that saves a file, runs --keep-format on it with a fake model, and returns the output."""

    def keep(name, text, column=None, encoding=None, stored_as=None, **more):
        (tmp_path / name).write_bytes(text.encode(stored_as or encoding or "utf-8"))
        return keep_format_output(tmp_path / name, column, encoding, **more).decode()

    return keep
