"""How large a model's keys and values can get, which decides whether float16 can hold them.

A layer's input is normalised, so its length is at most the root of its width, and a projection's
output is at most that times the length of a row. This holds for any tokens.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Lora
from tenuto.kernels.quantised import Quantised
from tenuto.kernels.roles import ReadWeight, Role

LARGEST = torch.finfo(torch.float16).max
SMALLEST = 2**-8
"""Typical numbers are far below their bound, and under this one they would be subnormal."""

ReadMatrix = Callable[[Role, int], Tensor | Quantised]


class KVRange:
    def __init__(self, shape: Architecture, read: ReadWeight, matrix: ReadMatrix) -> None:
        self._bounds: dict[tuple[Role, int], float] = {}
        self._inputs: dict[tuple[Role, int], Tensor] = {}
        """For each projection whose output is kept without a norm, the scale of its inputs."""

        def project(role: Role, layer: int, x: Tensor, gain: float) -> None:
            bias = float(read(role, layer, bias=True).abs().max()) if role in shape.biased else 0
            self._inputs[role, layer] = x * gain
            self._bounds[role, layer] = _longest_row(matrix(role, layer), x * gain) + bias * gain

        for layer in range(shape.kv_layers):
            if shape.recurs(layer):
                continue
            group = shape.groups[shape.places[layer][0]]
            # Rotation can gather a pair's whole length in one of its numbers.
            turned, normed = math.sqrt(2) * group.rope.amplitude, math.sqrt(group.head_dim)
            inputs = read("attention_norm", layer).float() * math.sqrt(shape.hidden)
            if shape.head_norms:
                gain = float(read("key_norm", layer).abs().max())
                self._bounds["key", layer] = turned * normed * gain
            else:
                project("key", layer, inputs, turned)
            if not shape.value_norm:
                project("value", layer, inputs, 1)

    @property
    def fits_float16(self) -> bool:
        return not any(0 < each < SMALLEST or each > LARGEST for each in self._bounds.values())

    def require_float16(self, lora: Lora, scale: float) -> None:
        for place in lora.keys() & self._inputs.keys():
            a, b = lora[place]
            added = abs(scale) * _longest_row(b @ a, self._inputs[place])
            if self._bounds[place] + added > LARGEST:
                raise InvalidInput(
                    f"at this scale the adapter can make the {place[0]}s of layer {place[1]} too "
                    'large for float16; lower adapter_scale, or load with kv_dtype="float32"'
                )


def in_rows(matrix: Tensor | Quantised) -> Iterator[Tensor]:
    """A quantised matrix comes a few rows at a time, since it is many times larger as floats."""
    if isinstance(matrix, Quantised):
        for rows in matrix.data.flatten(0, -2).split(64):
            # As one long row, since gguf takes sixteen at a time and spends most of it on calls.
            yield Quantised(rows.reshape(1, -1), matrix.type).dequantised().view(len(rows), -1)
    else:
        yield matrix


def _longest_row(matrix: Tensor | Quantised, scales: Tensor) -> float:
    lengths = (torch.linalg.vector_norm(rows * scales, dim=1).max() for rows in in_rows(matrix))
    return float(max(lengths))
