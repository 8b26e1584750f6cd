import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.batch import Segment
from tenuto.kernels.cpu import team
from tenuto.memory.layout import Arena, CacheGroup
from tenuto.models.fused import load_decoder
from tests.kernels.harness import ODD, Pages, bits, error, prompt, reference
from tests.tiny_models import tiny_llama

SHAPES = {
    "odd": ODD,
    "tied": ODD | {"tie_word_embeddings": True},
    "one layer": {"num_hidden_layers": 1},
    "no groups": {"num_key_value_heads": 4, "head_dim": 128},
    "one huge group": {"num_attention_heads": 32, "num_key_value_heads": 1},
    "narrow": {"hidden_size": 5, "intermediate_size": 1, "head_dim": 2},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("odd"), **ODD)


@pytest.fixture(scope="module", params=["auto", "int8", "int4"])
def decoder(request, folder):
    return load_decoder(folder, kv_dtype=torch.float16, weights=request.param)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_matches_the_reference(tmp_path, shape, dtype):
    folder = tiny_llama(tmp_path, dtype=dtype, **SHAPES[shape])
    fused, plain = Pages(load_decoder(folder, kv_dtype=torch.float32)[0]), Pages(reference(folder))
    for length in (1, 32, 33, 210):
        found, expected = fused.last(prompt(length)), plain.last(prompt(length))
        assert error(found, expected) < 1e-4
        assert found.best == expected.best
        assert found.log_total == pytest.approx(expected.log_total, abs=1e-4)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pages_hold_what_the_reference_writes_and_nothing_else(folder, kv_dtype):
    fused = Pages(load_decoder(folder, kv_dtype=kv_dtype)[0])
    plain = Pages(reference(folder, kv_dtype))
    tolerance = max(1e-4, 8 * torch.finfo(kv_dtype).eps)
    assert error(fused.last(prompt(70)), plain.last(prompt(70))) < tolerance
    torch.testing.assert_close(
        fused.arena.flat, plain.arena.flat, atol=tolerance, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", ["odd", "tied", "no groups"])
def test_int8_stays_near_the_reference(tmp_path, shape):
    folder = tiny_llama(tmp_path, **SHAPES[shape])
    decoder, _ = load_decoder(folder, kv_dtype=torch.float32, weights="int8")
    found, expected = Pages(decoder).last(prompt(100)), Pages(reference(folder)).last(prompt(100))
    assert 1e-3 < np.std(found.values - expected.values) < 0.1 * np.std(expected.values)


def test_bits_do_not_depend_on_batch_slicing_or_threads(decoder, threads):
    prompts = [prompt(length, seed=length) for length in (1, 31, 64, 97, 230)]
    expected = [list(map(bits, Pages(decoder).every(tokens))) for tokens in prompts]
    for seed in range(12):
        rng, pages = random.Random(seed), Pages(decoder)
        threads(1 + seed % 4)
        tables = [[pages.table(len(tokens))] for tokens in prompts]
        seen = [0] * len(prompts)
        while unfinished := [i for i, tokens in enumerate(prompts) if seen[i] < len(tokens)]:
            chosen = rng.sample(unfinished, rng.randint(1, len(unfinished)))
            slices = [prompts[i][seen[i] :][: rng.choice([1, 1, 2, 7, 40, 150])] for i in chosen]
            segments = [
                Segment(tokens, seen[i], tables[i], rng.random() < 0.7)
                for i, tokens in zip(chosen, slices, strict=True)
            ]
            for i, segment, logits in zip(chosen, segments, pages.step(*segments), strict=True):
                seen[i] += len(segment.tokens)
                assert (logits is not None) == segment.wanted
                assert logits is None or bits(logits) == expected[i][seen[i] - 1]


def test_sequences_that_share_pages_get_the_bits_they_would_alone(decoder):
    pages, trunk = Pages(decoder, capacity=128), prompt(150)
    table = pages.table(len(trunk))
    pages.step(Segment(trunk, 0, [table], False))
    # Two read the trunk's own last page, and the others branch off at a page's edge.
    segments = [Segment(trunk[at : at + 1], at, [table], True) for at in (130, 149)]
    for seed, shared in enumerate([4, 4, 2, 4, 3, 4, 1, 4, 4, 0, 4, 4]):
        tokens = prompt([1, 3, 40][seed % 3], seed=seed + 1)
        own = table[:shared] + pages.table(len(tokens))
        segments.append(Segment(tokens, 32 * shared, [own], True))
    for segment, logits in zip(segments, pages.step(*segments), strict=True):
        assert bits(logits) == bits(Pages(decoder).last(trunk[: segment.start] + segment.tokens))


def test_repeating_a_step_changes_nothing_and_earlier_logits_stay(decoder):
    pages = Pages(decoder)
    segment = Segment(prompt(50), 0, [pages.table(50)], True)
    (first,) = pages.step(segment)
    before, stored = bits(first), pages.arena.flat.view(torch.int16).clone()
    assert bits(pages.step(segment)[0]) == before
    assert torch.equal(pages.arena.flat.view(torch.int16), stored)
    assert bits(pages.last(prompt(50, seed=1))) != before
    assert bits(first) == before


def test_a_sequence_with_ruined_pages_harms_no_other(decoder):
    pages = Pages(decoder)
    expected = bits(pages.last(prompt(5)))
    ruined = Segment(prompt(9), 40, [pages.table(49)], True)
    good = Segment(prompt(5), 0, [pages.table(5)], True)
    first, second = pages.step(ruined, good)
    assert 0 <= first.best < decoder.vocab_size
    assert bits(second) == bits(pages.last(prompt(5))) == expected


def test_values_beyond_float16_do_not_reach_back_to_earlier_tokens(tmp_path):
    path = tiny_llama(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 3e4
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    pages = Pages(load_decoder(tmp_path, kv_dtype=torch.float16)[0])
    assert bits(pages.every(prompt(20))[3]) == bits(pages.last(prompt(20)[:4]))


def test_the_lowest_of_tied_tokens_is_best(tmp_path):
    path = tiny_llama(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    # Every real score is the same, and negative for some prompts, so padding would beat it.
    tensors["lm_head.weight"][:] = tensors["lm_head.weight"][0].clone()
    save_file(tensors, path)
    rows = Pages(load_decoder(tmp_path, kv_dtype=torch.float16)[0]).every(prompt(20))
    assert min(row.values[0] for row in rows) < 0
    for row in rows:
        assert row.best == 0
        assert row.log_total == pytest.approx(row.values[0] + np.log(259), abs=1e-5)


def test_threads_share_a_decoder_each_with_its_own_arena(decoder, threads):
    def run(seed):
        torch.set_num_threads(2)
        return bits(Pages(decoder).last(prompt(20 + 9 * seed, seed)))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(24))) == list(map(run, range(24)))


def test_idle_helpers_use_no_cpu(decoder, threads):
    threads(3)
    pages = Pages(decoder)
    pages.last(prompt(40))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_can_step(decoder, threads):
    threads(2)
    pages, context = Pages(decoder), multiprocessing.get_context("fork")
    expected, answers = bits(pages.last(prompt(40))), context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(bits(pages.last(prompt(40)))), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert answers.get() == expected


@pytest.mark.parametrize(
    ("segment", "refusal"),
    [
        (Segment([301], 0, [[0]], True), InvalidInput),
        (Segment([-1], 0, [[0]], True), InvalidInput),
        (Segment([], 0, [[0]], True), InvalidInput),
        (Segment([1], -1, [[0]], True), InvalidInput),
        (Segment([1], 32, [[0]], True), InvalidInput),
        (Segment([1], 0, [[64]], True), InvalidInput),
        (Segment([1], 0, [[-1]], True), InvalidInput),
        (Segment([1], 4096, [[0] * 129], True), ContextOverflow),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused_untouched(decoder, segment, refusal):
    pages = Pages(decoder)
    with pytest.raises(refusal):
        pages.step(Segment([1], 0, [[1]], True), segment)
    assert pages.arena.flat.isnan().all()


def test_an_arena_of_another_shape_is_refused(decoder):
    with pytest.raises(InvalidInput, match="this decoder needs"):
        decoder.step([Arena(CacheGroup(1, 1, 2), 1)], [Segment([1], 0, [[0]], True)])


def test_an_empty_batch_has_no_logits(decoder):
    assert Pages(decoder).step() == []


def test_an_interrupt_while_waking_helpers_leaves_none_writing(decoder, threads, monkeypatch):
    threads(3)
    whole, interrupted = Pages(decoder), Pages(decoder)
    segment = Segment(prompt(300), 0, [whole.table(300)], True)
    whole.step(segment)
    inbox = team._helpers.inbox

    def interrupt_the_second(number):
        if number == 2:
            raise KeyboardInterrupt
        return inbox(number)

    monkeypatch.setattr(team._helpers, "inbox", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        interrupted.step(segment)
    assert torch.equal(interrupted.arena.flat.view(torch.int16), whole.arena.flat.view(torch.int16))
