import tempfile

import pytest


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """The process's ``TMPDIR``, initially empty."""
    (path := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path
