import onnx
import pytest
from click.testing import CliRunner

from engine.cli import commands
from tests.support import parse_model


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in-process, in an empty directory. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(*arguments, exit_code=0):
        result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_command


@pytest.fixture
def save_model(tmp_path):
    """Saves a model given in ONNX's text syntax, and returns its path."""

    def save_model(text, name="m.onnx"):
        onnx.save(parse_model(text) if isinstance(text, str) else text, tmp_path / name)
        return tmp_path / name

    return save_model
