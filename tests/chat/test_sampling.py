from collections import Counter

import numpy as np
import pytest

from tenuto.kernels.batch import Logits
from tenuto.kernels.sampling import HostSampler
from tenuto.models.chat.options import Options


def picks(scores, count, prompt=(), **options):
    values = np.array(scores, np.float32)
    params = Options.parse({"seed": 0, **options}, len(values)).sampling(count, set())
    sampler, logits = HostSampler(params, prompt), Logits(values, int(values.argmax()), 0.0)
    return [sampler.pick(logits, position) for position in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"logit_bias": {"1": -100}}, [1, 0, 2, 3]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    counts = Counter(picks(np.log([1, 4, 2, 3]), 3000, **options))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / 3000 for token in range(4)]
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.03)


def test_a_wide_nucleus_is_not_cut_short():
    tokens = picks(-np.arange(5000) * 1e-6, 300, top_p=0.5)
    assert 2300 < max(tokens) < 2510


def test_penalties():
    scores = [3.0, 2.5, 1.2]
    assert picks(scores, 4, temperature=0, presence_penalty=2) == [0, 1, 2, 0]
    assert picks(scores, 4, temperature=0, frequency_penalty=0.3) == [0, 0, 1, 0]
    assert picks(scores, 2, prompt=[0], temperature=0, repetition_penalty=3) == [1, 2]
