import pytest
import torch

from tenuto.models.dreamzero.networks import Networks
from tests.dreamzero.vectors import Vectors


@pytest.fixture(scope="session")
def vectors(shared):
    return Vectors(shared / "dreamzero" / "vectors")


@pytest.fixture(scope="session")
def networks(vectors):
    return Networks(vectors.checkpoint, vectors.prompts, torch.float32, torch.device("cpu"))
