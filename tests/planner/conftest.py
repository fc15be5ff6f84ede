import pytest


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Variables under which the tests share one calibration, and leave the user's alone."""
    return {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
