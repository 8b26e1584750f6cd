import numpy as np
import pytest
import torch

from tenuto import Conflict, InvalidInput, OverBudget
from tenuto.identity import tensor_bytes
from tenuto.memory.budget import Budget
from tenuto.state import IntermediateBuffer, Payload


def test_a_request_is_added_whole_and_gathered_in_batch_order():
    buffer = IntermediateBuffer()
    first = buffer.add(
        "a", embeddings=torch.ones(2, 3), features=[np.arange(3)], extra={"x.y": 1, "x.z.w": 2}
    )
    second = buffer.add("b")
    b, a = buffer.gather([second, first])
    assert b == {"id": "b", "embeddings": None, "features": None}
    assert (a["id"], a["x"]) == ("a", {"y": 1, "z": {"w": 2}})
    assert torch.equal(a["embeddings"], torch.ones(2, 3))
    assert a["features"][0].tolist() == [0, 1, 2]


def test_update_merges_plain_keys_pairs_and_dictionaries():
    buffer = IntermediateBuffer()
    slot = buffer.add("a", extra={"kept": 1, "group": {"kept": 2, "old": 3}, "leaf": 0})
    (before,) = buffer.gather([slot])
    buffer.update(slot, {"new": 4, ("group", "old"): 5, "group": {"deep": {"x": 6}}, "leaf.x": 7})
    (after,) = buffer.gather([slot])
    assert (after["kept"], after["new"], after["leaf"]) == (1, 4, {"x": 7})
    assert after["group"] == {"kept": 2, "old": 5, "deep": {"x": 6}}
    assert before["group"] == {"kept": 2, "old": 3}
    with pytest.raises(TypeError):
        after["group"]["old"] = 0


def test_nothing_aliases_what_the_caller_holds():
    buffer = IntermediateBuffer(device_resident=["resident"])
    tensor, array, items = torch.ones(4, requires_grad=True), np.ones(4), [1]
    slot = buffer.add("a", embeddings=tensor, features=array)
    buffer.update(slot, {"resident": tensor, "nest": [{"in": (tensor[1:],)}], "items": items})
    tensor.detach().zero_()
    array[:] = 0
    items.clear()
    (entries,) = buffer.gather([slot])
    for kept in (entries["embeddings"], entries["resident"], entries["nest"][0]["in"][0]):
        assert kept.all() and not kept.requires_grad
    assert entries["features"].all() and entries["items"] == [1]


def test_tensors_go_to_the_host_unless_their_key_is_marked():
    class Elsewhere(torch.Tensor):
        """Lives on another device, and copies as ones."""

        device = torch.device("meta")

        def to(self, device, **options):
            return torch.ones(1, device=device)

    buffer, tensor = IntermediateBuffer(["a", ("b", "c")]), Elsewhere(1)
    slot = buffer.add("a", extra={"a.x": [tensor], "b": {"c": tensor, "d": [tensor]}, "c": tensor})
    (got,) = buffer.gather([slot])
    places = got["a"]["x"][0], got["b"]["c"], got["b"]["d"][0], got["c"]
    assert [each.device.type for each in places] == ["meta", "meta", "cpu", "cpu"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int64"])
def test_a_payload_round_trips(dtype):
    tensor, buffer = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)), IntermediateBuffer()
    payload = Payload(tensor_bytes(tensor).tobytes(), (2, 3), dtype)
    (entries,) = buffer.gather([buffer.add("a", embeddings=payload, extra={"in.list": [payload]})])
    for decoded in (entries["embeddings"], entries["in"]["list"][0]):
        assert decoded.dtype == tensor.dtype and torch.equal(decoded, tensor)


@pytest.mark.parametrize(
    "bad",
    [
        Payload(bytes(7), (2,), "float32"),
        Payload(bytes(8), (2,), "float33"),
        Payload(bytes(8), (-1, -2), "float32"),
        Payload(bytes(8), (2, "text"), "float32"),
        Payload(b"", (0, 2**70), "float32"),
        Payload("text", (1,), "float32"),
        object(),
    ],
)
def test_what_cannot_be_decoded_is_refused_and_changes_nothing(bad):
    buffer = IntermediateBuffer()
    with pytest.raises(InvalidInput):
        buffer.add("a", embeddings=bad)
    assert len(buffer) == 0
    slot = buffer.add("a", extra={"x": 1})
    with pytest.raises(InvalidInput):
        buffer.update(slot, {"x": 2, "y": bad})
    assert buffer.gather([slot])[0]["x"] == 1


def test_a_slot_is_clean_for_its_next_owner_and_refuses_the_last():
    buffer = IntermediateBuffer()
    late = buffer.add("same id", extra={"secret": 1})
    buffer.remove(late)
    slot = buffer.add("same id")
    assert slot.index == late.index
    for use in (lambda s: buffer.update(s, {"x": 1}), lambda s: buffer.gather([s]), buffer.remove):
        with pytest.raises(Conflict):
            use(late)
    assert set(buffer.gather([slot])[0]) == {"id", "embeddings", "features"}


def test_a_budget_counts_and_bounds_the_entries():
    buffer, budget = IntermediateBuffer(), Budget(1000, lambda: False)
    slot = buffer.add("a", embeddings=torch.zeros(200), budget=budget)
    assert budget.resident == buffer.nbytes == 801
    with pytest.raises(OverBudget):
        buffer.update(slot, {"more": torch.zeros(100)})
    buffer.update(slot, {"embeddings": None, "more": torch.zeros(100)})
    assert budget.resident == 401
    buffer.remove(slot)
    assert budget.resident == buffer.nbytes == len(buffer) == 0
