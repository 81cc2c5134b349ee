import pytest
from typer.testing import CliRunner

from q7x2_jax._command import app


@pytest.fixture
def q7x2(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False)
