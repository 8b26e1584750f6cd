import pytest

import tenuto
from tests.client.support import Echo, Smoother, serving


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def _smoother(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    keys = ["ada: ada-key", "bob: bob-key"]
    with serving(tenuto.Engine(Smoother(), store=store), api_keys=keys, max_queue=4) as served:
        yield served


@pytest.fixture
def smoother(_smoother):
    """The example's model, with a store, two tenants and a queue of four. Its client is Ada's."""
    with tenuto.Client(_smoother.url, api_key="ada-key", timeout=60) as _smoother.client:
        yield _smoother


@pytest.fixture(scope="module")
def _echo():
    with serving(tenuto.Engine(Echo(), memory="8MiB")) as served:
        yield served


@pytest.fixture
def echo(_echo):
    with tenuto.Client(_echo.url, timeout=60) as _echo.client:
        yield _echo
