import shutil

import pytest

from tenuto.api import load_model
from tests.example_files import write_lora
from tests.serve.support import CONTEXT, PuppetServer
from tests.speech.support import VOICE, WHISPER
from tests.tiny_models import tiny_llama
from tests.video.tiny import tiny_smolvlm


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("served") / "tiny", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """The shared fixture would keep this folder's longer context for the tests that follow."""
    return load_model(tiny_folder)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    return {
        name: write_lora(tmp_path_factory.mktemp("adapter"), layers=2, width=64, seed=seed)
        for seed, name in enumerate(["poet", "team/judge"])
    }


@pytest.fixture(scope="session")
def _open_server(tiny_folder, adapters):
    arguments = ["--memory", "256MiB", "--stall-after", 1, "--allow-origin", "https://app.example"]
    arguments += [f"--adapter={name}={folder}" for name, folder in adapters.items()]
    with PuppetServer(tiny_folder, *arguments) as server:
        yield server


@pytest.fixture(scope="session")
def _keyed_server(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys").write_text("operator: ada-key\nbob-key\n")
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
    """Two tenants, a store and small limits. Its own clients are Ada's, the operator."""
    yield _keyed_server
    _keyed_server.direct()


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def seeing(seeing_folder):
    """Takes images, and fetches them from 127.0.0.1."""
    with PuppetServer(seeing_folder, "--memory", "64MiB", "--image-host", "127.0.0.1") as server:
        yield server


@pytest.fixture(scope="session")
def _speaking_server(seeing_folder):
    if not shutil.which("espeak-ng"):
        pytest.skip("the espeak-ng program is absent")
    arguments = ["--memory", "256MiB", "--listen", WHISPER, "--voice", VOICE]
    with PuppetServer(seeing_folder, *arguments) as server:
        yield server


@pytest.fixture
def speaking(_speaking_server):
    """Takes images and audio, has a voice, and fetches nothing."""
    yield _speaking_server
    _speaking_server.direct()
