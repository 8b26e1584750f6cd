import pytest
import torch

from tenuto.models import dreamzero
from tenuto.models.dreamzero.networks import Networks
from tests.dreamzero.checkpoints import tiny_checkpoint
from tests.dreamzero.vectors import Vectors


@pytest.fixture(scope="session")
def vectors(shared):
    return Vectors(shared / "dreamzero" / "vectors")


@pytest.fixture(scope="session")
def networks(vectors):
    return Networks(vectors.checkpoint, vectors.prompts, torch.float32)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("dreamzero"))


@pytest.fixture(scope="session")
def quick_model(checkpoint):
    return dreamzero.load(checkpoint, schedule="mask5", keep_video=4)
