import pytest


@pytest.fixture(autouse=True)
def _no_config_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture
def lib(monkeypatch):
    """isotrain.accelerate in this process, as before any Accelerator."""
    from isotrain import accelerate

    for name in vars(accelerate.state.shared):
        monkeypatch.setattr(accelerate.state.shared, name, None)
    return accelerate
