import pytest

from tenuto import Engine
from tenuto.models.video_generation import load
from tests.video_generation import tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_wan(tmp_path_factory.mktemp("wan"), "WanCausalDMDPipeline")


@pytest.fixture(scope="session")
def model(folder):
    """Six tokens a frame, so that the sink and the window end in the middle of pages."""
    return load(folder, size="48x32", recipe="longlive")


@pytest.fixture
def engine(model):
    with Engine(model) as engine:
        yield engine
