"""The CUDA decoder beside the reference, in pages full of NaN."""

import random
from array import array
from functools import cache

import numpy as np
import torch

from tenuto.kernels.cuda.decoder import CudaDecoder
from tenuto.kernels.reference import ReferenceDecoder
from tenuto.memory.devices import choose_device
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.memory.slab import device_arenas
from tenuto.models.fused import Weights
from tests.gpu.support import SIMULATED, new_folder
from tests.kernels.extended import quantise_fp8
from tests.tiny_models import tiny_checkpoint

PAGES = 64 if SIMULATED else 2048
# Of logits with a deviation of about 2, by the coarser of the weights' dtype and the cache's.
TOLERANCE = {torch.float32: 5e-4, torch.float16: 0.05, torch.bfloat16: 0.5}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(259), k=length)


def bits(output):
    return output.logits.tobytes(), list(output.logprobs)


def twins(*model, **config):
    """With all its pages free again."""
    found = _twins(*model, **config)
    found.reset()
    return found


@cache
def _twins(family, dtype=torch.float32, kv_dtype=torch.float32, fp8=None, **config):
    folder = tiny_checkpoint(new_folder(), family, dtype=dtype, **config)
    if fp8:
        quantise_fp8(folder, fp8)
    return Twins(Weights(folder), kv_dtype, max(TOLERANCE[dtype], TOLERANCE[kv_dtype]))


class Twins:
    def __init__(self, weights, kv_dtype, tolerance):
        self.shape, self.tolerance, gpu = weights.architecture, tolerance, choose_device("cuda")
        arguments = self.shape, weights.read, kv_dtype
        self.cuda = CudaDecoder(*arguments, gpu, stored=weights.read_stored)
        self.reference, groups = ReferenceDecoder(*arguments), self.cuda.cache_groups
        self.arenas = device_arenas(groups, PAGES * sum(each.page_bytes for each in groups), gpu)
        self.host_arenas = [Arena(group, PAGES) for group in groups]
        self.runner = self.cuda.runner(self.arenas)
        for arena in self.arenas * PAGES:
            arena.take()

    def reset(self):
        for arena in self.arenas:
            arena.slab.data.fill_(torch.nan)
        self._free = [random.Random(n).sample(range(PAGES), PAGES) for n in range(len(self.arenas))]

    def tables(self, tokens):
        pages = range(-(-tokens // PAGE_TOKENS))
        return [array("i", [free.pop() for _ in pages]) for free in self._free]

    def adapter(self, roles, scale, seed, rank=3):
        generator, lora = torch.Generator().manual_seed(seed), {}
        for place in ((role, layer) for role in roles for layer in range(self.shape.layers)):
            outputs, inputs = self.shape.shape(*place)
            a = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            lora[place] = a, torch.randn(outputs, rank, generator=generator) / (3 * rank) ** 0.5
        return self.cuda.adapter(lora, scale), self.reference.adapter(lora, scale)

    def run(self, *segments, masks=None, side=0):
        """On the GPU alone. A segment with no sampler scores its own tokens."""
        step = (self.reference.runner(self.host_arenas) if side else self.runner).forward(
            [
                each._replace(
                    adapter=each.adapter and each.adapter[side],
                    carry=each.carry and each.carry[side],
                    targets=each.targets or [7] * each.wanted * (each.sampler is None),
                    keeps_rows=each.wanted > 0,
                )
                for each in segments
            ]
        )
        step.sample(masks or {})
        return step.collect()

    def step(self, *segments):
        """Give it to both decoders, and require that they agree."""
        outputs = self.run(*segments)
        for got, want in zip(outputs, self.run(*segments, side=1), strict=True):
            assert (got is None) == (want is None)
            for name in ("logits", "hidden", "logprobs") if got else ():
                pair = getattr(got, name), getattr(want, name)
                np.testing.assert_allclose(*pair, rtol=0, atol=self.tolerance, equal_nan=False)
        return outputs
