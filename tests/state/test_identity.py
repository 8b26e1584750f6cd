import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import torch

from tenuto import TenutoError
from tenuto.identity import digest


def test_types_nestings_dtypes_and_shapes_all_differ():
    raw = torch.arange(4500, dtype=torch.int16)
    values = [
        *[None, True, False, 0, 1, -1, 255, 256, 2**64, 1.0, "1", b"1", "", b"", 0.0, -0.0],
        *[[], {}, [[]], [None], [1, [2]], [[1], 2], [1, 2], ["ab", "c"], ["a", "bc"]],
        *[{"a": 1}, [["a", 1]], {"a": {"b": 1}}, {"a": {}, "b": 1}, np.array(1), torch.tensor(1)],
        *[raw, raw.view(30, 150), raw.view(150, 30), raw.view(torch.float16), raw.numpy()],
        *[raw.view(torch.bfloat16), torch.zeros(0), torch.zeros(0, 2), np.zeros(0, np.float32)],
    ]
    for left, right in combinations(values, 2):
        assert digest(left) != digest(right), (left, right)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([1, (2, 3)], (1, [2, 3])),
        ([np.int8(3), np.float32(0.5), np.bool_(True), np.str_("x")], [3, 0.5, True, "x"]),
        (torch.arange(6).view(2, 3).T, torch.arange(6).view(2, 3).T.contiguous()),
        (torch.arange(6.0)[::6].bfloat16(), torch.zeros(1).bfloat16()),
        (torch.arange(6)[2::6], torch.tensor([2])),
        (torch.ones(1).expand(3), torch.ones(3, requires_grad=True)),
        (torch.tensor([1j]).conj(), torch.tensor([complex(0, -1)])),
        (np.arange(6).reshape(2, 3).T, np.arange(6).reshape(2, 3).T.copy()),
    ],
)
def test_equal_values_hash_alike_however_they_are_laid_out(left, right):
    assert digest(left) == digest(right)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_what_has_no_canonical_form_is_refused():
    loop = []
    loop.append(loop)
    refused = [object(), {1}, {1: "a"}, 1j, loop, torch.eye(2).to_sparse(), np.array([None])]
    refused += [np.zeros(1, [("a", "i4")]), np.longdouble(1), np.ones(1, np.longdouble)]
    refused += [np.datetime64(1, "ns"), torch.ones(1, device="meta")]
    refused += [torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)]
    for value in refused:
        with pytest.raises(TypeError) as caught:
            digest([value])
        assert isinstance(caught.value, TenutoError)


def test_a_digest_is_the_same_in_another_process():
    value = "{'b': [1, 2.5, None], 'a': 'é', 'c': __import__('numpy').arange(3)}"
    program = f"from tenuto.identity import digest; print(digest({value}).hex())"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == digest(eval(value)).hex()
