from functools import cache
from types import SimpleNamespace

import pytest

from tenuto.api import load_model
from tests.families.checkpoints import tiny_general, transformers_model


@pytest.fixture(scope="session")
def general(tmp_path_factory):
    """Gives an architecture's `folder`, its `model`, and transformers' as a `reference`."""

    @cache
    def load(architecture):
        folder = tiny_general(tmp_path_factory.mktemp(architecture), architecture)
        model = load_model(folder, device="cpu")
        return SimpleNamespace(folder=folder, model=model, reference=transformers_model(folder))

    return load
