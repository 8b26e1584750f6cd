"""Matrix products at the sizes that reach every tile."""

import unittest

import torch
from torch.nn.functional import silu

from tenuto.kernels.cuda.matmul import Matrix, interleaved, matmul
from tenuto.kernels.cuda.rows import gate
from tenuto.kernels.cuda.tiles import Tile
from tests.gpu.support import SIMULATED

if SIMULATED:  # Hopper's kinds of tile, which the simulator would not choose.
    INPUTS, WIDTHS = 256, (24,)
    CASES = [
        (16, Tile(16, 32, 128, 4, 2, swapped=True)),
        (20, Tile(16, 32, 64, 4, 2, False, True, True)),
    ]
else:
    INPUTS, WIDTHS = 4096, (2048, 12288)
    CASES = [(2**power, None) for power in range(4, 12)]


def product(x, matrix, rows, tile, activation=None):
    count = torch.tensor([rows - 1], dtype=torch.int32, device="cuda")
    out = x.new_empty(rows, len(matrix.weight) // (2 if activation else 1))
    return matmul(x[:rows], matrix, out, count, activation, tile)[: rows - 1], count


class Products(unittest.TestCase):
    def test_every_tile_gives_the_same_bits(self):
        torch.manual_seed(0)
        x = torch.randn(CASES[-1][0], INPUTS, device="cuda").bfloat16()
        for width in WIDTHS:
            halves = (torch.randn(2, width, INPUTS, device="cuda") / INPUTS**0.5).bfloat16()
            matrix, (left, right) = Matrix(interleaved(*halves)), x.float() @ halves.float().mT
            plain, count = product(x, matrix, len(x), None)
            gated = gate(plain, x.new_empty(len(plain), width), count, "silu")
            torch.testing.assert_close(
                gated.float(), (silu(left) * right)[:-1], atol=0.02, rtol=0.03
            )
            for rows, tile in CASES:
                with self.subTest(width=width, rows=rows):
                    assert torch.equal(product(x, matrix, rows, tile)[0], plain[: rows - 1])
                    assert torch.equal(product(x, matrix, rows, tile, "silu")[0], gated[: rows - 1])

    def test_every_fp8_number_is_exact(self):
        numbers = torch.arange(256, dtype=torch.uint8)
        numbers[[127, 255]] = 0  # These two are NaN.
        matrix = Matrix(numbers.view(16, 16).cuda(), torch.full((1, 16), 0.5, device="cuda"))
        got, _ = product(torch.eye(17, 16, device="cuda").bfloat16(), matrix, 17, None)
        assert torch.equal(
            got.T.flatten().float().cpu(), numbers.view(torch.float8_e4m3fn).float() / 2
        )
