"""Random number generators as state. Each goes on from where it was committed."""

import random
from typing import Any

import numpy as np
import torch

from tenuto.state.classes import register_state_type

_BIT_GENERATORS = {
    each.__name__: each
    for each in (
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.MT19937,
        np.random.Philox,
        np.random.SFC64,
    )
}


def _torch_generator(data: tuple[str, torch.Tensor]) -> torch.Generator:
    device, state = data
    return torch.Generator(device).set_state(state)


def _numpy_data(generator: np.random.Generator) -> tuple[Any, Any]:
    """With the seeds that `spawn` draws on."""
    bits = generator.bit_generator
    return bits.state, getattr(bits.seed_seq, "state", {})


def _numpy_generator(data: tuple[Any, Any]) -> np.random.Generator:
    state, seeds = data
    bits = _BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


def _legacy_numpy_generator(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


def _python_generator(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def register_generators() -> None:
    register_state_type(
        torch.Generator,
        lambda generator: (str(generator.device), generator.get_state()),
        _torch_generator,
        name="torch:Generator",
    )
    register_state_type(
        np.random.Generator, _numpy_data, _numpy_generator, name="numpy.random:Generator"
    )
    register_state_type(
        np.random.RandomState,
        lambda generator: generator.get_state(legacy=False),
        _legacy_numpy_generator,
        name="numpy.random:RandomState",
    )
    register_state_type(random.Random, random.Random.getstate, _python_generator)
