"""Experts, DeltaNet and Gemma 4's layers: equal to the reference, and the same bits anywhere."""

import unittest
from functools import cache
from itertools import product

import numpy as np
import torch
from gguf import GGMLQuantizationType

import tenuto
from tenuto.errors import InvalidInput
from tenuto.kernels.batch import Carry, Segment
from tenuto.models.fused import Weights
from tests.gguf_files import write_gguf
from tests.gpu.support import GREEDY, SIMULATED, new_folder
from tests.gpu.twins import TOLERANCE, Twins, bits, prompt
from tests.kernels.extended import FULL, LINEAR, SLIDING, quantise_fp8, tiny_extended
from tests.kernels.harness import Pages, random_lora, reference

# Between them these have every extension. Heads are few, since the interpreter is slow.
_TWO = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 12}
SETTINGS = {
    "qwen3_moe": _TWO | {"num_hidden_layers": 1, "mlp_only_layers": []},
    "qwen3_5_moe": _TWO | {"layer_types": [LINEAR, FULL]} | _DELTA,
    "gemma4": _TWO | {"layer_types": [SLIDING, FULL], "sliding_window": 9},
    "gemma4_small": {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]}
    | {"num_kv_shared_layers": 1, "sliding_window": 9},
}
LENGTH = 11 if SIMULATED else 700


def family(kind, dtype=torch.float32, fp8=None):
    """Its twins, with all their pages free again."""
    pair = _family(kind, dtype, fp8)
    pair.reset()
    return pair


@cache
def saved(kind, dtype=torch.float32, fp8=None):
    folder = tiny_extended(new_folder(), kind, dtype=dtype, **SETTINGS[kind] if SIMULATED else {})
    if fp8:
        quantise_fp8(folder, fp8)
    return folder


@cache
def _family(kind, dtype, fp8):
    kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    return Twins(Weights(saved(kind, dtype, fp8)), kv_dtype, TOLERANCE[dtype])


class Reader:
    """A sequence that is read in slices."""

    def __init__(self, pair, tokens, **fields):
        self.tokens, self.fields, self.tables = tokens, fields, pair.tables(len(tokens))
        self.net, self.seen, self.slots = pair.shape.delta_net, 0, (None, None)

    def up_to(self, end):
        start, self.seen, carries = self.seen, end, None
        if self.net:
            after = [torch.full(self.net.slot_shape, torch.nan, device=d) for d in ("cuda", "cpu")]
            carries, self.slots = list(map(Carry, self.slots, after)), after
        return Segment(self.tokens[start:end], start, self.tables, 1, carry=carries, **self.fields)


class Checks:
    """Each family is a class, so that on a GPU they compile side by side."""

    def adapter(self, pair):
        lora = random_lora(saved(self.kind))
        return pair.cuda.adapter(lora, 0.5), pair.reference.adapter(lora, 0.5)

    def test_it_equals_the_reference_with_adapters_and_embeddings(self):
        pair = family(self.kind)
        plain, tuned = Reader(pair, prompt(LENGTH)), Reader(pair, [7], adapter=self.adapter(pair))
        rows = np.random.default_rng(0).standard_normal((1, pair.shape.hidden), np.float32)
        pair.step(plain.up_to(2), Reader(pair, [3, -1], embeddings=rows).up_to(2))
        pair.step(tuned.up_to(1), plain.up_to(LENGTH))
        if plain.net:
            torch.testing.assert_close(plain.slots[0].cpu(), plain.slots[1], atol=1e-4, rtol=1e-4)

    def test_the_same_bits_whatever_the_slicing_and_the_batch(self):
        pair = family(self.kind, torch.float32 if SIMULATED else torch.bfloat16)
        whole, tuned = Reader(pair, prompt(LENGTH)), self.adapter(pair)
        want = bits(*pair.run(whole.up_to(LENGTH)))
        # For each slice: its end, and the length and adapter of a prompt beside it.
        slicings = [[(LENGTH - 1, 7, None), (LENGTH, 1, tuned)]]
        if not SIMULATED:
            for crowd, adapter in product((1, 20, 50, 100, 200, 400, 1500), (None, tuned)):
                slicings.append([(end, crowd, adapter) for end in (1, 3, 300, LENGTH - 1, LENGTH)])
        for slices in slicings:
            sliced = Reader(pair, prompt(LENGTH))
            for end, crowd, adapter in slices:
                other = Reader(pair, prompt(crowd, end), adapter=adapter)
                _, last = pair.run(other.up_to(crowd), sliced.up_to(end))
            assert bits(last) == want, slices
            assert not whole.net or torch.equal(whole.slots[0], sliced.slots[0])
            pair.reset()

    def through_an_engine(self):
        tokens, options = (
            prompt(4 if SIMULATED else 200),
            GREEDY | {"max_tokens": 2 if SIMULATED else 40},
        )
        path, folder = new_folder() / "session", saved(self.kind)
        with tenuto.Engine(folder, device="cuda", kv_dtype="float32", memory="16MiB") as engine:
            session = engine.session(raw=True)
            session.send(tokens[:-1], max_tokens=0)
            session.save(path)
            # Tenants share no cached prefix.
            turns = [(each, tokens[-1:]) for each in (session, engine.load(path, tenant="a"))]
            first, resumed = engine.send_all(turns, **options)
            cached = engine.session(raw=True).send(tokens, **options)
        assert first.logprobs == resumed.logprobs == cached.logprobs
        assert cached.usage.cached_tokens
        *before, last = *tokens, *first.token_ids
        want = Pages(reference(folder)).last(before)
        assert last == want.best and abs(first.logprobs[-1] - want.logprob(last)) < 1e-3

    if not SIMULATED:
        test_through_an_engine = through_an_engine


class Qwen35(Checks, unittest.TestCase):
    kind = "qwen3_5_moe"
    test_through_an_engine = Checks.through_an_engine

    def test_a_gguf_file_runs_in_bfloat16_with_its_own_order_of_heads(self):
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "hidden_size": 64}
        folder = tiny_extended(new_folder(), "qwen3_5", **_TWO, layer_types=[LINEAR, FULL], **heads)
        path = write_gguf(folder, folder / "model.gguf", type=GGMLQuantizationType.Q8_0)
        with tenuto.Engine(path, device="cuda", memory="16MiB") as engine:
            reply = engine.session(raw=True).send(prompt(6), max_tokens=1, top_logprobs=20)
        want = Pages(reference(folder)).last(prompt(6))
        self.assertLess(max(abs(p - want.logprob(t)) for t, p in reply.top_logprobs[0]), 0.15)

    def test_slots_that_the_kernels_would_overrun_are_refused(self):
        pair = family(self.kind)
        slot = torch.zeros(pair.shape.delta_net.slot_shape, device="cuda")
        segment = Segment([1], 1, pair.tables(2), 1)
        for wrong in (slot, slot.cpu(), slot.half(), slot[:, 1:]):
            with self.assertRaisesRegex(InvalidInput, "slot"):
                pair.runner.forward([segment._replace(carry=Carry(slot, wrong))])
        for carry in (None, Carry(None, slot)):
            with self.assertRaisesRegex(InvalidInput, "needs a carry"):
                pair.runner.forward([segment._replace(carry=carry)])


class Gemma4(Checks, unittest.TestCase):
    kind = "gemma4"


class SmallGemma4(Checks, unittest.TestCase):
    kind = "gemma4_small"


class Fp8Experts(unittest.TestCase):
    def setUp(self):
        self.pair = family("qwen3_moe", torch.float16, (16, 128))

    def test_they_stay_a_byte_each(self):
        self.pair.step(Reader(self.pair, prompt(5)).up_to(5))
        matrices = self.pair.cuda._network.projections.matrices.values()
        assert {each.weight.itemsize for each in matrices if each.weight.ndim == 3} == {1}

    def test_scores_that_are_not_finite_spoil_only_their_own_sequence(self):
        pair, crowd = self.pair, 1 if SIMULATED else 600
        (want,) = pair.run(Reader(pair, [1, 2]).up_to(2))
        rows = np.full((crowd, pair.shape.hidden), np.nan, np.float32)
        spoilt = Reader(pair, [-1] * crowd, embeddings=rows)
        bad, good = pair.run(spoilt.up_to(crowd), Reader(pair, [1, 2]).up_to(2))
        assert np.isnan(bad.logits).all() and bits(good) == bits(want)
