from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenuto.kernels.batch import Segment
from tenuto.kernels.cpu.decoder import FusedDecoder
from tenuto.kernels.quantised import Quantised
from tenuto.models.fused import Weights, load_decoder
from tenuto.models.hub import find_folder
from tests.kernels.harness import Pages


@pytest.fixture(scope="module")
def folder():
    return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def passages(folder):
    """Prose from Python's language reference, which comes with the interpreter."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    names = ["objects", "execmodel", "exceptions", "truth", "debugger", "customization"]
    return [tokenizer(" ".join(topics[name].split())).input_ids[:400] for name in names]


@pytest.fixture(scope="module")
def expected(folder, passages):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(passages[:1])).logits[0].numpy()


@pytest.mark.parametrize(
    ("kv_dtype", "worst", "median"), [(torch.float32, 1e-3, 1e-3), (torch.float16, 1e-1, 2e-2)]
)
def test_logits_match_transformers(folder, passages, expected, kv_dtype, worst, median):
    rows = Pages(load_decoder(folder, kv_dtype=kv_dtype)[0]).every(passages[0])
    errors = np.abs(np.stack([row.values for row in rows]) - expected).max(axis=1)
    print(f"{kv_dtype} KV: worst {errors.max():.1e}, median {np.median(errors):.1e}")
    assert errors.max() < worst
    assert np.median(errors) < median


def perplexity(decoder, passages):
    losses = []
    for *tokens, last in passages:
        pages = Pages(decoder, 16)
        segment = Segment(tokens, 0, pages.tables(len(tokens)), len(tokens))
        rows = zip(decoder.step(pages.arenas, [segment]), [*tokens[1:], last], strict=True)
        losses += [row.log_total - row.values[following] for row, following in rows]
    return np.exp(np.mean(losses))


def test_int8_perplexity_is_within_one_percent(folder, passages):
    exact, quantised = (
        perplexity(load_decoder(folder, kv_dtype=torch.float16, weights=weights)[0], passages)
        for weights in ("auto", "int8")
    )
    assert exact < 40
    assert quantised == pytest.approx(exact, rel=0.01)


def test_int4_is_no_worse_than_q4_0(folder, passages):
    checkpoint = Weights(folder)

    def as_llama_cpp_rounds(role, layer):
        type = gguf.GGMLQuantizationType["Q8_0" if role == "embedding" else "Q4_0"]
        blocks = gguf.quantize(checkpoint.read(role, layer).float().numpy(), type)
        return Quantised(torch.from_numpy(blocks), type)

    shape, read = checkpoint.architecture, checkpoint.read
    theirs = FusedDecoder(shape, read, torch.float16, stored=as_llama_cpp_rounds)
    ours, _ = load_decoder(folder, kv_dtype=torch.float16, weights="int4")
    assert perplexity(ours, passages) < perplexity(theirs, passages) < 40
