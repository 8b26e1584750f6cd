from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenuto.models.fused import load_decoder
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


def test_int8_perplexity_is_within_one_percent(folder, passages):
    def perplexity(weights):
        decoder, _ = load_decoder(folder, kv_dtype=torch.float16, weights=weights)
        losses = [
            row.log_total - row.values[following]
            for tokens in passages
            for row, following in zip(
                Pages(decoder, 16).every(tokens[:-1]), tokens[1:], strict=True
            )
        ]
        return np.exp(np.mean(losses))

    exact, quantised = perplexity("auto"), perplexity("int8")
    print(f"perplexity: {exact:.3f}, with int8 {quantised:.3f}")
    assert exact < 40
    assert quantised == pytest.approx(exact, rel=0.01)
