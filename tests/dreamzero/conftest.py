import pytest
import torch

import tenuto
from tenuto.models import dreamzero
from tenuto.models.dreamzero.networks import Networks
from tests.dreamzero.vectors import Vectors


@pytest.fixture(scope="session")
def vectors(shared):
    return Vectors(shared / "dreamzero" / "vectors")


@pytest.fixture(scope="session")
def networks(vectors):
    return Networks(vectors.checkpoint, vectors.prompts, torch.float32)


@pytest.fixture(scope="session")
def model(vectors):
    return dreamzero.load(vectors.checkpoint, prompts=vectors.prompts)


@pytest.fixture
def engine(model):
    with tenuto.Engine(model, memory="256MiB") as engine:
        yield engine


@pytest.fixture(scope="session")
def shrunk_checkpoint(vectors, tmp_path_factory):
    return vectors.shrunk_checkpoint(tmp_path_factory.mktemp("shrunk") / "checkpoint")


@pytest.fixture(scope="session")
def quick_model(shrunk_checkpoint):
    return dreamzero.load(shrunk_checkpoint, schedule="mask5", keep_video=4)
