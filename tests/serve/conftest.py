import pytest

from tests.serve.support import CONTEXT, PuppetServer
from tests.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("served") / "tiny", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def _open_server(tiny_folder):
    arguments = ["--memory", "256MiB", "--stall-after", 1, "--allow-origin", "https://app.example"]
    with PuppetServer(tiny_folder, *arguments) as server:
        yield server


@pytest.fixture(scope="session")
def _keyed_server(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys").write_text("ada-key\nbob-key\n")
    limits = ["--memory", "1MiB", "--max-queue", 4, "--max-responses", 10]
    arguments = ["--api-keys", folder / "keys", "--store", folder / "store", *limits]
    with PuppetServer(tiny_folder, *arguments, key="ada-key") as server:
        yield server


@pytest.fixture
def server(_open_server):
    """No keys, no store and plenty of memory."""
    yield _open_server
    _open_server.direct()


@pytest.fixture
def keyed(_keyed_server):
    """Two tenants, a store and small limits. Its own clients are Ada's."""
    yield _keyed_server
    _keyed_server.direct()
