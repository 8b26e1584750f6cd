"""Files in format 1, which every later release must open. Never regenerate or edit them.

`python -m tests.store.test_format_1 FOLDER` wrote them, and can write the next format's.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load as load_safetensors

import tenuto
from tenuto.identity import digest
from tenuto.models.chat.messages import parse_messages
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import Receipt
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, PagePool, State
from tenuto.store import Store, inspection, open_snapshot
from tests.store.chats import TEXTS
from tests.tiny_models import tiny_llama

FILES = Path(__file__).with_name("format_1")
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
VALUE = {
    "plain": [None, True, 1, -0.0, "é", {"$looks like a tag": 1}],
    "beyond JSON": (float("inf"), b"\x00\xff"),
    "array": np.arange(6, dtype=np.int16).reshape(2, 3),
    "tensor": torch.tensor([[0.5, -3.0]], dtype=torch.bfloat16),
}


def new_state():
    pool = PagePool(CacheGroup(2, 1, 2, torch.float16), CacheGroup(1, 2, 2, window=8))
    return State(kv=PagedKV(pool), ring=LatentBuffer(2), value=FixedState(), gone=FixedState())


def state_after(turns):
    state = new_state()
    for turn in range(turns):
        with state.turn():
            keys = [torch.arange(40.0 * heads).view(20, heads, 2) + turn for heads in (1, 1, 2)]
            state.kv.commit(([k + i for i, k in enumerate(keys)], [-each for each in keys]))
            state.ring.append(turn)
            state.value.commit(VALUE)
            state.gone.reset()
    return state


def contents(state):
    return digest([list(state.kv.view()), state.ring.view(), state.value.view(), len(state.gone)])


def test_a_saved_state_opens():
    state = new_state().load(FILES / "state.tenuto")
    assert type(state.value.view()["beyond JSON"]) is tuple
    assert (contents(state), state.gone.resident) == (contents(state_after(3)), False)
    state.rewind(2)
    assert contents(state) == contents(state_after(1))


def test_its_chunks_are_safetensors_documents():
    with open_snapshot(FILES / "state.tenuto") as snapshot:
        objects = snapshot.manifest.savepoints[1].objects
        page, value = (
            load_safetensors(snapshot.get(objects[n].chunks[0])) for n in ("kv", "value")
        )
    assert page["keys"].shape == (2, 1, 2, 20)
    assert page["values"][1, 0].tolist() == (-torch.arange(40.0).view(20, 2)).tolist()
    assert torch.equal(value["2"], VALUE["tensor"])


@pytest.mark.parametrize("source", ["snapshot", "store", "fork in the store"])
def test_a_stored_chat_goes_on_without_recomputing(source, tmp_path):
    expected = json.loads((FILES / "expected.json").read_text())
    store = shutil.copytree(FILES / "store", tmp_path / "store")
    assert Store(store).gc().chunks_removed == 0
    assert [verdict.problems for verdict in inspection.verify(Store(store))] == [[], []]
    with tenuto.Engine(FILES / "model", store=store, prefix_cache=False) as engine:
        if source == "snapshot":
            chat = engine.load(FILES / "chat.tenuto")
        else:
            chat = engine.session("ada" if source == "store" else "🎻", tenant="acme", create=False)
        assert (chat.turns, chat.messages) == (3, expected["messages"])
        reply = chat.send(TEXTS[3], **GREEDY)
        assert reply.usage.cached_tokens == expected["cached_tokens"]
        # Kernels may change, so the last bits may too.
        assert reply.logprobs == pytest.approx(expected["logprobs"], abs=0.02)
        chat.rewind(to=1)
        assert chat.messages == expected["messages"][:3]


def test_a_stored_fork_knows_its_parent_from_a_later_session_of_that_id(tmp_path):
    store = shutil.copytree(FILES / "store", tmp_path / "store")
    with tenuto.Engine(FILES / "model", store=store) as engine:
        parent, fork = engine.sessions(tenant="acme")
        [(id, time)] = fork.ancestors
        engine.session(id, tenant="acme").delete()
        assert parent.created <= time < engine.session(id, tenant="acme").info.created
        timeline = engine.session(fork.id, tenant="acme").timeline("messages")
        assert timeline.item_turns == [0, 1, 1, 2, 2, 3, 3]


def test_a_retry_still_matches_its_stored_receipt():
    """A new option must not change the digest of a request that leaves it out."""
    messages = parse_messages([{"role": "user", "content": "Hi"}])
    receipt = Receipt.of(messages, Options.parse({"idempotency_key": "k"}, 100))
    assert receipt.request == "9a8cb110d72c1c9f5918c5dc05010563fc4ce42e890f7fe461826cd42a065bb2"


def write_files(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    model = tiny_llama(folder / "model", **sizes, **heads)
    state_after(3).save(folder / "state.tenuto")
    with (
        # So that a head has both a compacted base and a delta after it.
        patch("tenuto.store.writer.DELTA_BYTES", 7000),
        tenuto.Engine(model, store=folder / "store", prefix_cache=False) as engine,
    ):
        chat = engine.session("ada", tenant="acme", system="Be brief.")
        for text in TEXTS[:3]:
            chat.send(text, **GREEDY)
        chat.fork("🎻")
        chat.save(folder / "chat.tenuto")
        reply = chat.fork().send(TEXTS[3], **GREEDY)
        expected = {
            "messages": chat.messages,
            "cached_tokens": reply.usage.cached_tokens,
            "logprobs": reply.logprobs,
        }
    Store(folder / "store").gc()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (folder / ".gitattributes").write_text("* -text\n")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
