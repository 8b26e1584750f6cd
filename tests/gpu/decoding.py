"""The CUDA decoder against the reference, step for step, in pages full of NaN."""

import random
import unittest
from functools import cache

import numpy as np
import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import PROJECTIONS
from tenuto.kernels.batch import Segment
from tenuto.kernels.cuda.decoder import CudaDecoder
from tenuto.kernels.reference import ReferenceDecoder
from tenuto.memory.devices import choose_device
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.memory.slab import device_arenas
from tenuto.memory.window import Window
from tenuto.models.fused import Weights
from tests.gpu import simulator
from tests.gpu.support import SIMULATED, new_folder
from tests.tiny_models import FAMILIES, tiny_checkpoint

PAGES = 48 if SIMULATED else 1024
# Of logits with a deviation of about 2, by the coarser of the weights' dtype and the cache's.
TOLERANCE = {torch.float32: 5e-4, torch.float16: 0.05, torch.bfloat16: 0.5}
# Nothing here is a multiple of a tile.
ODD = {
    "hidden_size": 75,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 38,
    "vocab_size": 301,
}


@cache
def decoders(family, dtype=torch.float32, kv_dtype=torch.float32, graphs=False, **config):
    checkpoint = Weights(tiny_checkpoint(new_folder(), family, dtype=dtype, **config))
    arguments = checkpoint.architecture, checkpoint.read, kv_dtype
    cuda = CudaDecoder(*arguments, choose_device("cuda"), graphs=graphs)
    tolerance = max(TOLERANCE[dtype], TOLERANCE[kv_dtype])
    return cuda, ReferenceDecoder(*arguments), checkpoint.architecture, tolerance


def prompt(length, seed=0):
    return random.Random(seed).choices(range(259), k=length)


class Twins:
    """Gives each step to both decoders, and requires that they agree."""

    def __init__(self, *model, **config):
        self.cuda, self.reference, self.shape, self.tolerance = decoders(*model, **config)
        groups = self.cuda.cache_groups
        nbytes = PAGES * sum(group.page_bytes for group in groups)
        self.arenas = device_arenas(groups, nbytes, choose_device("cuda"))
        self.arenas[0].slab.data.fill_(torch.nan)
        self.host_arenas = [Arena(group, PAGES) for group in groups]
        for arena in self.arenas * PAGES:
            arena.take()
        self._free = [
            random.Random(seed).sample(range(PAGES), PAGES) for seed in range(len(groups))
        ]

    def tables(self, tokens):
        return [[free.pop() for _ in range(-(-tokens // PAGE_TOKENS))] for free in self._free]

    def adapter(self, roles, scale, seed):
        generator, lora = torch.Generator().manual_seed(seed), {}
        for place in ((role, layer) for role in roles for layer in range(self.shape.layers)):
            outputs, inputs = self.shape.shape(place[0])
            a = torch.randn(3, inputs, generator=generator) / inputs**0.5
            lora[place] = a, torch.randn(outputs, 3, generator=generator) / 3
        return self.cuda.adapter(lora, scale), self.reference.adapter(lora, scale)

    def step(self, *segments):
        mine, theirs = (
            [each._replace(adapter=each.adapter and each.adapter[side]) for each in segments]
            for side in (0, 1)
        )
        answers = self.cuda.step(self.arenas, mine)
        for got, want in zip(answers, self.reference.step(self.host_arenas, theirs), strict=True):
            if got:
                np.testing.assert_allclose(got.values, want.values, rtol=0, atol=self.tolerance)
                np.testing.assert_allclose(got.log_total, want.log_total, atol=self.tolerance)
                assert got.best == got.values.argmax()
        return answers

    def converse(self, length):
        """Prompts in slices that straddle pages and windows, beside a decode; then decodes."""
        long, short = self.tables(length + 1), self.tables(40)
        tokens, cut = prompt(length), length // 2 + 3
        self.step(Segment(tokens[:cut], 0, long, False), Segment(prompt(31, 1), 0, short, True))
        self.step(Segment([5], 31, short, True), Segment(tokens[cut:], cut, long, True))
        self.step(Segment([7], length, long, True), Segment([9], 32, short, True))


def seen_pages(table, segment, group):
    """Only those that the segment sees."""
    first, low = segment.attention_span(group, segment.start)
    end = -(-segment.end // PAGE_TOKENS)
    return table[: min(first // PAGE_TOKENS, end)] + table[low // PAGE_TOKENS : end]


class Decoding(unittest.TestCase):
    def test_each_family_matches_the_reference(self):
        # Gemma has all that Qwen3 and Mistral add to Llama, and Qwen2 has the rest.
        for family in ("gemma3", "qwen2") if SIMULATED else FAMILIES:
            with self.subTest(family):
                Twins(family).converse(70 if SIMULATED else 1500)

    def test_half_precision_and_sizes_that_fit_no_tile(self):
        Twins("qwen3", torch.bfloat16, torch.float16, **ODD).converse(36)

    if not SIMULATED:

        def test_every_head_size_grouping_and_dtype(self):
            dtypes = [(torch.float32,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float16)]
            for head_dim, heads in ((64, 2), (96, 14), (128, 8), (256, 4)):
                for pair in dtypes:
                    with self.subTest(head_dim=head_dim, dtypes=pair):
                        config = {"head_dim": head_dim, "num_attention_heads": heads}
                        Twins("qwen3", *pair, **config).converse(700)

    def test_a_window_and_sliding_layers_need_only_the_pages_that_they_see(self):
        twins, window, tokens = Twins("gemma3"), Window(32, 64), prompt(131)
        tables = twins.tables(len(tokens))
        for start, end in ((0, 20), (20, 100), (100, 130), (130, 131)):
            segment = Segment(tokens[start:end], start, tables, True, window=window)
            groups = zip(tables, twins.cuda.cache_groups, strict=True)
            twins.step(segment._replace(tables=[seen_pages(t, segment, g) for t, g in groups]))

    def test_positions_in_the_millions(self):
        twins, window = Twins("qwen2"), Window(32, 64)
        (table,) = twins.tables(64)
        twins.step(Segment(prompt(32), 0, [table], False, window=window))
        twins.step(Segment(prompt(9, 1), 32 * 10**6, [table], True, window=window))

    def test_adapters_and_embeddings_mix_in_one_batch(self):
        twins = Twins("qwen2")
        whole, partial = twins.adapter(PROJECTIONS, 1.0, 0), twins.adapter(("value", "up"), 0.5, 1)
        embeddings = np.random.default_rng(0).standard_normal((2, 64), np.float32)
        segments = [
            Segment(prompt(5), 0, twins.tables(5), True, adapter=adapter)
            for adapter in (whole, None, partial, whole)
        ]
        segments[2:2] = [
            Segment([3, -(2**62), 4, -8], 0, twins.tables(4), True, rows, adapter=adapter)
            for rows, adapter in ((embeddings, partial), (-embeddings, None))
        ]
        answers = twins.step(*segments)
        assert np.abs(answers[0].values - answers[1].values).max() > 0.5

    def test_graphs_follow_their_sequences_and_pad_their_batches(self):
        for _ in range(1 if SIMULATED else 2):  # Each pool needs graphs of its own.
            twins = Twins("gemma3", graphs=True)
            lengths = [3, 31, 5] if SIMULATED else [3, 31, 500, *range(60, 80)]
            tables = [twins.tables(length + 4) for length in lengths]
            twins.step(
                *(Segment(prompt(n), 0, t, False) for n, t in zip(lengths, tables, strict=True))
            )
            replays, kept = simulator.Graph.replays, []
            for step in range(3):
                pairs = list(zip(lengths, tables, strict=True))[:: -1 if step else 1]
                first, *_ = twins.step(*(Segment([n % 99], n + step, t, True) for n, t in pairs))
                kept.append((first.values, first.values.copy()))
            assert all(np.array_equal(*pair) for pair in kept), "a later step changed the logits"
            assert twins.cuda._graphs[twins.arenas[0]]._captured
            assert not SIMULATED or simulator.Graph.replays == replays + 3

    if SIMULATED:

        def test_a_step_waits_for_the_gpu_once(self):
            twins = Twins("qwen2")
            embeddings, adapter = np.ones((1, 64), np.float32), twins.adapter(("key",), 1.0, 0)
            simulator.waits.clear()
            twins.step(Segment([1, -1], 0, twins.tables(2), True, embeddings, adapter=adapter))
            assert simulator.waits == ["synchronize"], simulator.waits

    def test_what_the_kernels_would_not_check_is_refused(self):
        twins = Twins("qwen2")
        for tokens, table in (([259], [0]), ([1], [PAGES * 9]), ([1], [-1]), ([1] * 33, [0])):
            with self.assertRaises(InvalidInput):
                twins.cuda.step(twins.arenas, [Segment(tokens, 0, [table], True)])
        with self.assertRaisesRegex(InvalidInput, "on cuda"):
            twins.cuda.step(twins.host_arenas, [Segment([1], 0, [[0]], True)])
