import pytest

from isotrain.config import load


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty project, for a user without a config."""
    folder = tmp_path / "project"
    (folder / ".git").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.delenv("ISOTRAIN_CONFIG", raising=False)
    return folder


@pytest.fixture
def read(project):
    def read(text, name="given.yaml"):
        (project / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(project / name)

    return read
