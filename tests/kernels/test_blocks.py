import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tenuto.errors import InvalidInput
from tenuto.kernels.cpu.blocks import LAYOUTS
from tenuto.kernels.cpu.rounding import at_most
from tenuto.kernels.cpu.weights import rounded_matrix
from tenuto.kernels.quantised import Quantised
from tests.kernels.blocks import (
    assert_is_product,
    check_layouts,
    exact_inputs,
    random_matrix,
    through_the_kernels,
)


def test_every_layout_holds_its_weights_exactly_and_keeps_its_bits_in_any_tile():
    assert check_layouts()


@pytest.mark.parametrize("rows", [(64, 32, 32, 7), (32, 16, 16, 3), (5, 40, 19, 32), (33, 1, 1, 1)])
def test_one_matrix_joins_parts_of_any_formats_without_loss(rows):
    types = Type.Q4_K, Type.Q6_K, Type.Q6_K
    parts = [random_matrix(type, count, 256) for type, count in zip(types, rows[:3], strict=True)]
    floats, x = torch.randn(rows[3], 256).bfloat16(), exact_inputs(9, 256)
    found, weights = through_the_kernels([*parts, floats], x)
    assert np.array_equal(weights, torch.cat([*(p.dequantised() for p in parts), floats.float()]))
    assert_is_product(found, x, weights)


def squared_error(rounded, weights):
    return float((rounded.dequantised()[..., : weights.shape[-1]] - weights).square().sum())


def test_four_bits_are_nearer_than_llama_cpps_and_eight_as_near():
    weights = torch.randn(3, 50, 128, generator=torch.Generator().manual_seed(0)) / 40
    for type, most in (Type.Q4_0, 0.97), (Type.Q8_0, 1.01):
        theirs = Quantised(torch.from_numpy(gguf.quantize(weights.numpy(), type)), type)
        ours = at_most(type, weights)
        assert squared_error(ours, weights) < most * squared_error(theirs, weights)


@pytest.mark.parametrize("type", [Type.Q4_0, Type.Q8_0])
def test_zeros_tiny_weights_and_ragged_rows_are_rounded(type):
    weights = torch.randn(4, 45) * torch.tensor([0, 1e-12, 1, 1e4])[:, None]
    rounded = at_most(type, weights).dequantised()
    assert not rounded[:2].any() and not rounded[:, 45:].any()
    errors = (rounded[2:, :45] - weights[2:]).abs().amax(1) / weights[2:].abs().amax(1)
    assert errors.max() < (0.25 if type == Type.Q4_0 else 0.005)


@pytest.mark.parametrize("type", [Type.Q2_K, Type.Q3_K, Type.IQ3_S])
def test_a_format_with_no_layout_runs_as_int8(type):
    matrix = random_matrix(type, 2, 40, 256)
    rounded, weights = at_most(None, matrix), matrix.dequantised()
    assert rounded.type == Type.Q8_0
    assert squared_error(rounded, weights) < 1e-4 * weights.square().sum()


def test_only_what_has_more_bits_is_rounded():
    four, six = (random_matrix(type, 4, 256) for type in (Type.IQ4_XS, Type.Q6_K))
    assert at_most(Type.Q4_0, four) is four
    assert at_most(Type.Q8_0, six) is six
    assert at_most(Type.Q4_0, six).type == Type.Q4_0


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_row_and_no_other(number):
    x = exact_inputs(3, 256)
    x[1, 70] = number
    for type in LAYOUTS:
        found, _ = through_the_kernels([random_matrix(type, 32, 256)], x)
        assert np.isfinite(found[::2]).all() and np.isnan(found[1]).all(), type


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("number", [np.nan, -np.inf, 1e9])
def test_a_weight_that_rounding_would_hide_is_refused(weights, number):
    matrix = torch.ones(40, 64)
    matrix[33, 5] = number
    with pytest.raises(InvalidInput, match=r"the up of layer 3 .* not finite"):
        rounded_matrix(None, lambda *_: matrix, weights, "up", 3)
