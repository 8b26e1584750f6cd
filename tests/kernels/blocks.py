"""Random matrices in GGUF's formats, and their products through the kernels."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tenuto.kernels.cpu.blocks import LAYOUTS
from tenuto.kernels.cpu.layers import SET, Active, linear
from tenuto.kernels.cpu.packing import ABSENT, MATRIX, Packer, padded, unpack_row
from tenuto.kernels.cpu.team import TeamFunction, deal
from tenuto.kernels.quantised import Quantised

# Where a block has float16, which random bytes could make infinite.
_FLOAT16S = {Type.Q6_K: (208,), Type.Q3_K: (108,), Type.Q2_K: (80, 82)} | dict.fromkeys(
    (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)
)


def random_matrix(type, *shape, seed=0):
    """The first row has every bit of its codes set, which is where sums could overflow."""
    (*outer, inputs), (weights, size) = shape, GGML_QUANT_SIZES[type]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (*outer, inputs // weights, size), np.uint8)
    blocks[..., 0, :, :] = 127 if type == Type.Q8_0 else 255
    for at in _FLOAT16S.get(type, (0,)):
        scales = rng.normal(0, 1e-3, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    return Quantised(torch.from_numpy(blocks).flatten(-2), type)


@TeamFunction
def _multiply_and_unpack(team, x, rows, layer, loras, out, weights):
    linear(team, x, rows, layer, loras, SET, out, layer)
    for row in deal(team, len(weights)):
        unpack_row(layer[0], row, weights[row])


def through_the_kernels(parts, x):
    """The product of x and the parts, and the weights as they were packed."""
    packer, (rows, inputs) = Packer(), x.shape
    layer = np.array([packer.pack(*parts), ABSENT], MATRIX)
    outputs, x = sum(part.shape[0] for part in parts), np.pad(x, [(0, 0), (0, -inputs % 32)])
    active = Active(rows, np.zeros(1, np.int64), np.empty_like(x), np.empty_like(x))
    out = np.empty((rows, padded(outputs)), np.float32)
    weights = np.empty((outputs, padded(inputs)), np.float32)
    _multiply_and_unpack.run(1, x, active, layer, np.empty((0, 2), MATRIX), out, weights)
    return out[:, :outputs], weights[:, :inputs]


def exact_inputs(rows, inputs):
    """Rounding to int8 leaves them as they are. The first two rows are all at its limits."""
    rng = np.random.default_rng(1)
    groups = rng.integers(-127, 128, (rows, inputs // 32, 32))
    groups[..., 5], groups[0], groups[1] = 127, 127, -127
    scales = 2.0 ** rng.integers(-9, -4, (rows, inputs // 32, 1))
    return (groups * scales).reshape(rows, inputs).astype(np.float32)


def assert_is_product(found, x, weights):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (np.abs(found - x @ weights.T) <= 1e-5 * (np.abs(x) @ np.abs(weights).T)).all()


def check_layouts():
    """Gives the products' bytes."""
    x, products = exact_inputs(13, 512), b""
    for type in LAYOUTS:
        matrix = random_matrix(type, 45, 512)
        found, weights = through_the_kernels([matrix], x)
        assert np.array_equal(weights, matrix.dequantised()), type
        assert_is_product(found, x, weights)
        for rows in range(1, 8):  # Tiles of every height.
            assert np.array_equal(through_the_kernels([matrix], x[-rows:])[0], found[-rows:]), type
        products += found.tobytes()
    return products
