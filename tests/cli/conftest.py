import pytest

from tests.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return str(tiny_llama(tmp_path_factory.mktemp("tiny")))
