"""Embeddings, windows and adapters: what a segment may bring beside its tokens."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.kernels.batch import Segment
from tenuto.memory.window import Window
from tenuto.models.fused import Weights, load_decoder
from tests.kernels.harness import ODD, Pages, Stream, bits, error, prompt, random_lora, reference
from tests.tiny_models import tiny_checkpoint, tiny_llama

WINDOW = Window(32, 96)
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma3": {"sliding_window": 45},
    "mistral": {"sliding_window": 5},
}


def load(folder, weights="auto"):
    return load_decoder(folder, kv_dtype=torch.float32, weights=weights)[0]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    config = ODD | MODELS[request.param] | {"max_position_embeddings": 256}
    return tiny_checkpoint(tmp_path_factory.mktemp("odd"), request.param, **config)


@pytest.fixture(scope="module")
def decoder(folder):
    return load(folder)


def test_embeddings_stand_in_for_negative_ids(folder, decoder):
    checkpoint, prompts = Weights(folder), [prompt(40, seed) for seed in range(3)]
    table = checkpoint.read("embedding", 0).float() * checkpoint.architecture.embedding_scale
    for pages in Pages(decoder), Pages(reference(folder)):
        segments = []
        for every, tokens in zip((2, 1, 7), prompts, strict=True):
            ids = [token if i % every else -(1 << 62) - i for i, token in enumerate(tokens)]
            segments.append(Segment(ids, 0, pages.tables(40), True, table[tokens[::every]].numpy()))
        for tokens, logits in zip(prompts, pages.step(*segments), strict=True):
            assert bits(logits) == bits(pages.last(tokens))


@pytest.mark.parametrize("window", [WINDOW, Window(0, 32), Window(64, 96)])
def test_a_window_matches_the_reference_past_the_context(folder, decoder, window):
    found, expected = (
        Stream(Pages(each, capacity=16), prompt(400), window=window).finish(37)
        for each in (decoder, reference(folder))
    )
    assert max(map(error, found, expected)) < 1e-4


def test_a_window_changes_no_bit_until_it_is_full(decoder):
    found, expected = (Pages(decoder).every(prompt(96), window=each) for each in (WINDOW, None))
    assert list(map(bits, found)) == list(map(bits, expected))


@pytest.mark.parametrize("start", [64, 4096, 50_000_000])
def test_one_layer_sees_a_window_as_a_prompt_of_what_is_kept(tmp_path, start):
    """With one layer, keys and values do not depend on what came before them."""
    folder, firsts, latest = tiny_llama(tmp_path, num_hidden_layers=1), prompt(32), prompt(55, 1)
    for decoder in load(folder), reference(folder):
        pages = Pages(decoder)
        table = pages.table(96)
        pages.step(Segment(firsts, 0, [table], False))
        # These tokens see one page more, which cannot change what they leave in their own.
        earlier = [table[0], table[0], table[1]]
        pages.step(Segment(latest[:32], start, [earlier], False, window=WINDOW))
        (found,) = pages.step(Segment(latest[32:], start + 32, [table], True, window=WINDOW))
        assert error(found, pages.last(firsts + latest)) < 1e-4


def test_a_long_stream_needs_no_more_workspace(tmp_path):
    decoder = load(tiny_llama(tmp_path))
    stream = Stream(Pages(decoder, capacity=8), prompt(20_000), window=WINDOW)
    for _ in range(4):
        stream.pages.step(stream.next(64))
    before = decoder._work
    bits(stream.finish(64)[-1])
    assert decoder._work is before


@pytest.mark.parametrize(
    ("rank", "roles"), [(3, ("key", "up")), (40, ("query", "value", "output", "gate", "down"))]
)
def test_an_adapter_matches_the_reference(folder, decoder, rank, roles):
    lora, plain = random_lora(folder, rank, roles), reference(folder)
    found, expected = (
        Pages(each).last(prompt(120), adapter=each.adapter(lora, 0.7)) for each in (decoder, plain)
    )
    assert error(found, expected) < 1e-4
    assert error(found, Pages(decoder).last(prompt(120))) > 0.1


def test_an_adapter_is_its_product_added_to_the_weights(tmp_path):
    folder = tiny_llama(tmp_path, dtype=torch.float32)
    lora, decoder = random_lora(folder), load(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for module, (role, layer, _) in Weights(folder).projections().items():
        a, b = lora[role, layer]
        tensors[f"{module}.weight"] -= 0.5 * b @ a
    save_file(tensors, folder / "model.safetensors")
    found = Pages(decoder).last(prompt(50), adapter=decoder.adapter(lora, -0.5))
    assert error(found, Pages(load(folder)).last(prompt(50))) < 1e-4


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_bits_do_not_depend_on_the_windows_and_adapters_of_others(folder, weights, threads):
    decoder = load(folder, weights)
    first = decoder.adapter(random_lora(folder), 1.0)
    second = decoder.adapter(random_lora(folder, 33, ("value", "down")), 2.0)
    options = [
        {},
        {"window": WINDOW},
        {"adapter": first},
        {"adapter": second, "window": Window(0, 64)},
        {"adapter": first, "window": Window(64, 128)},
    ]
    prompts = [prompt(150 + 20 * i, seed=i) for i in range(len(options))]
    cases = list(zip(prompts, options, strict=True))
    expected = [list(map(bits, Pages(decoder).every(tokens, **each))) for tokens, each in cases]
    for seed in range(3):
        rng, pages = random.Random(seed), Pages(decoder, capacity=128)
        threads(1 + seed)
        streams = [Stream(pages, tokens, **each) for tokens, each in cases]
        while unfinished := [i for i, stream in enumerate(streams) if stream.left]:
            chosen = rng.sample(unfinished, rng.randint(1, len(unfinished)))
            counts = rng.choices([1, 1, 2, 7, 40, 110], k=len(chosen))
            segments = [
                streams[i].next(count, rng.random() < 0.7)
                for i, count in zip(chosen, counts, strict=True)
            ]
            for i, logits in zip(chosen, pages.step(*segments), strict=True):
                assert logits is None or bits(logits) == expected[i][streams[i].seen - 1]


def test_forks_with_different_windows_read_shared_pages_as_they_would_alone(decoder):
    pages, trunk = Pages(decoder, capacity=128), prompt(96)
    shared = pages.table(96)
    pages.step(Segment(trunk, 0, [shared] * len(pages.arenas), False))
    segments = []
    for seed, window in enumerate([None, WINDOW, Window(64, 96), WINDOW, Window(0, 96), None]):
        tokens = prompt([1, 3, 40][seed % 3], seed + 1)
        tables = [shared + pages.table(len(tokens))] * len(pages.arenas)
        segments.append(Segment(tokens, 96, tables, True, window=window))
    for segment, logits in zip(segments, pages.step(*segments), strict=True):
        alone = Pages(decoder).last(trunk + segment.tokens, window=segment.window)
        assert bits(logits) == bits(alone)


@pytest.mark.parametrize(
    ("segment", "refusal"),
    [
        (Segment([-1, -2], 0, [[0]], True, np.zeros((1, 64), np.float32)), InvalidInput),
        (Segment([-1], 0, [[0]], True, np.zeros((1, 63), np.float32)), InvalidInput),
        (Segment([1], 0, [[0]], True, np.zeros((1, 64), np.float32)), InvalidInput),
        (Segment([1], 500, [[0, 2]], True, window=WINDOW), InvalidInput),
        (Segment([1] * 40, 500, [[0, 2, 3]], True, window=WINDOW), InvalidInput),
        (Segment([1], 5000, [[0] * 256], True, window=Window(0, 8192)), ContextOverflow),
        (Segment([1], 0, [[0], [0]], True), InvalidInput),
        (Segment([1], 0, [[0]], True, adapter={}), InvalidInput),
    ],
)
def test_a_segment_that_lacks_what_it_needs_is_refused_untouched(tiny_folder, segment, refusal):
    pages = Pages(load(tiny_folder))
    with pytest.raises(refusal):
        pages.step(Segment([1], 0, [[1]], True), segment)
    assert pages.arena.flat.isnan().all()


def test_an_adapter_for_another_model_is_refused(tiny_folder, folder, decoder):
    with pytest.raises(InvalidInput, match="made for this model"):
        decoder.adapter(random_lora(tiny_folder), 1.0)
    for place in ("head", 0), ("query", 9):
        with pytest.raises(InvalidInput, match="not a linear layer"):
            decoder.adapter({place: (torch.ones(1, 75), torch.ones(301, 1))}, 1.0)
    with pytest.raises(InvalidInput, match="its decoder"):
        Pages(load(tiny_folder)).last([1], adapter=decoder.adapter(random_lora(folder), 1.0))


@pytest.mark.parametrize("sizes", [(32, 32), (-32, 64), (1, 64), (0, 70), (0.0, 64)])
def test_a_window_is_whole_pages_with_room_for_the_latest(sizes):
    with pytest.raises(InvalidInput, match="multiples of 32"):
        Window(*sizes)
