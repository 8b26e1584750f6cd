"""Checks the kernels on whichever CPU Numba targets, and prints a digest of their logits."""

import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from numba import njit

from tenuto.kernels.cpu.emit import FLOAT16
from tenuto.kernels.cpu.vectors import address, read_number, write_number
from tenuto.models.fused import load_decoder
from tests.kernels.blocks import check_layouts
from tests.kernels.harness import Pages, bits, error, prompt, reference


@njit
def through_float16(numbers, halves, restored):
    for i in range(len(numbers)):
        write_number(address(halves, i), FLOAT16, numbers[i])
        restored[i] = read_number(address(halves, i), FLOAT16)


def check_float16():
    """Every finite float16, every tie between two, and the float32 on either side of those."""
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    numbers = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    numbers = np.concatenate([numbers, -numbers])
    halves, restored = np.empty(len(numbers), np.uint16), np.empty_like(numbers)
    through_float16(numbers, halves, restored)
    assert np.array_equal(halves, numbers.astype(np.float16).view(np.uint16))
    assert np.array_equal(restored, numbers.astype(np.float16))


def check_decoders(folders):
    digest, tokens = sha256(check_layouts()), prompt(75)
    for folder in folders:
        expected = Pages(reference(folder)).last(tokens)
        for kv_dtype, weights, tolerance in (
            (torch.float32, "auto", 1e-4),
            (torch.float16, "auto", 1e-2),
            (torch.bfloat16, "auto", 1e-1),
            (torch.float16, "int8", 0.5),
        ):
            pages = Pages(load_decoder(folder, kv_dtype=kv_dtype, weights=weights)[0])
            every = pages.every(tokens)
            assert error(every[-1], expected) < tolerance
            for length in range(1, 15):  # Tiles of every height.
                assert bits(pages.last(tokens[:length])) == bits(every[length - 1])
            digest.update(every[-1].values.tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    check_float16()
    print(check_decoders(map(Path, sys.argv[1:])))
