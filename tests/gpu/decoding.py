"""The runner's steps: equal to the reference, and the same bits in any batch."""

import unittest

import numpy as np
import torch

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.architecture import PROJECTIONS
from tenuto.kernels.batch import Segment
from tenuto.kernels.sampling import SamplingParams
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.window import Window
from tests.gpu import simulator
from tests.gpu.support import SIMULATED
from tests.gpu.twins import PAGES, bits, prompt, twins

# Nothing here is a multiple of a tile.
ODD = {
    "hidden_size": 75,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 38,
    "vocab_size": 301,
}
HALF = torch.bfloat16, torch.float16


def converse(pair, length):
    """Prompts in slices that straddle pages and windows, beside a decode; then decodes."""
    long, short = pair.tables(length + 1), pair.tables(40)
    tokens, cut = prompt(length), length // 2 + 3
    pair.step(Segment(tokens[:cut], 0, long, 0), Segment(prompt(31, 1), 0, short, 1))
    pair.step(Segment([5], 31, short, 1), Segment(tokens[cut:], cut, long, 2))
    pair.step(Segment([7], length, long, 1), Segment([9], 32, short, 1))


def last_bits(pair, tokens, cuts, crowd=(), **fields):
    """Of a prompt that is read in these slices, each behind the crowd."""
    tables = pair.tables(len(tokens))
    for start, end in zip((0, *cuts), (*cuts, len(tokens)), strict=True):
        *_, last = pair.run(*crowd, Segment(tokens[start:end], start, tables, 1, **fields))
    return bits(last)


def seen_pages(table, segment, group):
    """Only those that the segment sees."""
    first, low = segment.attention_span(group, segment.start)
    end = -(-segment.end // PAGE_TOKENS)
    return table[: min(first // PAGE_TOKENS, end)] + table[low // PAGE_TOKENS : end]


class Reference(unittest.TestCase):
    def test_each_family(self):
        # Gemma has all that Qwen3 and Mistral add to Llama, and Qwen2 has the rest.
        for family in ("gemma3", "qwen2"):
            with self.subTest(family):
                converse(twins(family), 70 if SIMULATED else 1500)

    def test_half_precision_and_sizes_that_fit_no_tile(self):
        converse(twins("qwen3", *HALF, **ODD), 36 if SIMULATED else 700)

    if not SIMULATED:

        def test_large_heads(self):
            converse(twins("qwen3", *HALF, head_dim=256), 700)

    def test_fp8_weights_stay_a_byte_each(self):
        sizes = {"num_hidden_layers": 1, "intermediate_size": 260}
        for block in ((16, 128), (None, None)):
            pair = twins("llama", *HALF, fp8=block, **sizes)
            pair.step(Segment(prompt(9 if SIMULATED else 300), 0, pair.tables(300), 1))
            assert {
                each.weight.itemsize for each in pair.cuda._network.projections.matrices.values()
            } == {1}

    def test_a_window_and_sliding_layers_need_only_the_pages_that_they_see(self):
        pair, window, tokens = twins("gemma3"), Window(32, 64), prompt(131)
        tables = pair.tables(len(tokens))
        for start, end in ((0, 20), (20, 100), (100, 130), (130, 131)):
            segment = Segment(tokens[start:end], start, tables, 1, window=window)
            groups = zip(tables, pair.cuda.cache_groups, strict=True)
            pair.step(segment._replace(tables=[seen_pages(t, segment, g) for t, g in groups]))

    def test_float16_pages_saturate(self):
        pair = twins("qwen2", torch.float32, torch.float16, num_hidden_layers=1)
        for (stack, _), matrix in pair.cuda._network.projections.matrices.items():
            if "key" in stack:
                matrix.bias[-1] = 1e6  # Of the last value.
        tables = pair.tables(3)
        (output,) = pair.run(Segment([1, 2, 3], 0, tables, 1))
        _, values = pair.arenas[0].read(0, list(tables[0]))
        assert values[:3, -1, -1].tolist() == [65504] * 3 and np.isfinite(output.logits).all()

    def test_positions_in_the_millions(self):
        pair, window = twins("qwen2"), Window(32, 64)
        tables = pair.tables(64)
        pair.step(Segment(prompt(32), 0, tables, 0, window=window))
        pair.step(Segment(prompt(9, 1), 32 * 10**6, tables, 1, window=window))

    def test_adapters_and_embeddings_mix_in_one_batch(self):
        pair = twins("qwen2")
        whole, partial = pair.adapter(PROJECTIONS, 1.0, 0), pair.adapter(("value", "up"), 0.5, 1)
        embeddings = np.random.default_rng(0).standard_normal((2, 64), np.float32)
        segments = [
            Segment(prompt(9), 0, pair.tables(9), 1, adapter=adapter)
            for adapter in (whole, None, partial, whole)
        ]
        segments[2:2] = [
            Segment([3, -(2**62), 4, -8], 0, pair.tables(4), 1, rows, adapter=adapter)
            for rows, adapter in ((embeddings, partial), (-embeddings, None))
        ]
        outputs = pair.step(*segments)
        assert np.abs(outputs[0].logits - outputs[1].logits).max() > 0.5

    def test_steps_beyond_the_graphs_capacities(self):
        pair, length = twins("qwen2"), 70 if SIMULATED else 2100
        wide = pair.adapter(("query",), 1.0, 0, rank=20 if SIMULATED else 400)
        pair.step(Segment(prompt(length), 0, pair.tables(length), length // 2, adapter=wide))


class SameBits(unittest.TestCase):
    def test_whatever_the_slicing_and_the_batch(self):
        models = [twins("qwen3", *HALF, **ODD)]
        length, slicings, many = 135, [(3, 70, 134)], 17
        if not SIMULATED:
            models += twins("gemma3"), twins("qwen3", *HALF, head_dim=128, num_attention_heads=8)
            length, many = 1500, 300
            slicings += [(1499,), (700, 1490), (255, 256, 513, 1400), (1000,)]
        for pair in models:
            tokens, adapter = prompt(length), pair.adapter(("gate",), 1.0, 0)
            crowd = [Segment([n % 99], 0, pair.tables(1), 1, adapter=adapter) for n in range(many)]
            want = last_bits(pair, tokens, ())
            for cuts in slicings:
                for others in (crowd,) if SIMULATED else ((), crowd[:20], crowd[:100], crowd):
                    with self.subTest(head_dim=pair.shape.head_dim, cuts=cuts, others=len(others)):
                        assert last_bits(pair, tokens, cuts, others) == want

    def test_under_a_window_and_an_adapter(self):
        pair, length = twins("qwen3", *HALF, **ODD), 100 if SIMULATED else 1500
        window = Window(32, 64) if SIMULATED else Window(288, 896)
        fields = {"window": window, "adapter": pair.adapter(PROJECTIONS, 1.0, 0)}
        other = Segment(prompt(3), 0, pair.tables(3), 0, adapter=pair.adapter(("key",), 1.0, 1))
        whole = last_bits(pair, prompt(length), (), **fields)
        assert (
            last_bits(pair, prompt(length), (length // 2, length - 1), [other], **fields) == whole
        )


class Overlap(unittest.TestCase):
    def decode(self, pair, steps, *, overlapped):
        runner, params = pair.runner, SamplingParams(steps, seed=5, frequency_penalty=1.0)
        rows = [(pair.tables(steps), runner.sampler(params, [])) for _ in range(3)]
        tokens, launched = [1, 2, 3], []
        for position in range(steps):
            step = runner.forward(
                [
                    Segment(
                        [t], position, own, 1, sampler=s, uncollected=overlapped and position > 0
                    )
                    for t, (own, s) in zip(tokens, rows, strict=True)
                ]
            )
            if overlapped and launched:
                launched[-1].collect()
            step.sample({})
            launched.append(step)
            if not overlapped:
                tokens = [each.token_ids[0] for each in step.collect()]
        return launched

    def test_a_step_takes_its_tokens_from_the_device_and_may_be_collected_late(self):
        pair, steps = twins("qwen2"), 3 if SIMULATED else 300
        want = [step.collect() for step in self.decode(pair, steps, overlapped=False)]
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
            assert [step.collect() for step in self.decode(pair, steps, overlapped=True)] == want

    if SIMULATED:

        def test_a_decode_step_is_one_launch_and_a_few_bytes_down(self):
            pair = twins("qwen2")
            for record in (simulator.launches, simulator.waits, simulator.downloads):
                record.clear()
            self.decode(pair, 2, overlapped=True)
            assert simulator.launches == ["graph"] * 2 and simulator.waits == ["event"]
            assert simulator.downloads == [3 * 8] * 2

    def test_what_the_kernels_would_not_check_is_refused(self):
        pair, good = twins("qwen2"), Segment([1], 0, [[0]], 1, targets=[1])
        for wrong in (
            *({"tokens": tokens} for tokens in ([259], [-1], [], [1] * 33)),
            *({"tables": tables} for tables in ([[PAGES * 9]], [[-1]], [[]], [])),
            *({"targets": targets} for targets in ([259], [-1], [1, 1])),
            {"wanted": 2},
            {"ranks": 21},
            {"start": -1},
        ):
            with self.subTest(wrong), self.assertRaises(InvalidInput):
                pair.runner.forward([good, good._replace(**wrong)])
        with self.assertRaises(ContextOverflow):
            pair.runner.forward([good._replace(start=4096, tables=[[0] * 129])])
        with self.assertRaisesRegex(InvalidInput, "on cuda"):
            pair.cuda.runner(pair.host_arenas)
