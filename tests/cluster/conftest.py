import pytest

from tests.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def long_folder(tmp_path_factory):
    """A tiny model with room for a reply that lasts."""
    return tiny_llama(tmp_path_factory.mktemp("replicated") / "tiny", max_position_embeddings=32768)


@pytest.fixture(scope="session")
def long_model(long_folder):
    from tenuto.api import load_model

    return load_model(long_folder)
