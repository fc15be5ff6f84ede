import pytest

from tests import stores


@pytest.fixture(scope="session")
def store():
    """The variables that lead to a new bucket."""
    with stores.moto() as port, stores.Proxy(port) as proxy:
        yield {"BUCKET": proxy.new_bucket(), **proxy.variables}
