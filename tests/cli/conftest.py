import pytest

from jaxnet import cli


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs a command line in `tmp_path` and returns (exit status, stdout, stderr)."""
    monkeypatch.setattr("jaxnet.backend.persistent_cache.enable_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    return lambda command: (cli.main(command.split()), *capsys.readouterr())
