"""Whatever a reader is given, it gives a value that can be used or an error of ours."""

import json
import traceback
from collections import Counter
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
import torch

import tenuto
from tenuto.api import load_model
from tenuto.models.dreamzero.checkpoint import read_config
from tenuto.models.dreamzero.observation import parse
from tenuto.serve.robot.codec import pack, unpack
from tenuto.state import IntermediateBuffer, Payload
from tenuto.store import ChunkRef, open_snapshot
from tenuto.store.snapshot import HEADER_BYTES, _header
from tests.dreamzero.checkpoints import TINY, observe, write_settings
from tests.families.kinds import KINDS, Kind
from tests.fuzzing import mutants
from tests.tiny_models import tiny_llama
from tests.video.tiny import tiny_smolvlm


class Outcomes(Counter):
    def __init__(self):
        self.crashes = {}

    @contextmanager
    def of(self, changes):
        try:
            yield
            self["used"] += 1
        except tenuto.TenutoError:
            self["refused"] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.crashes.setdefault(f"{place.filename}:{place.lineno}", f"{error!r} from {changes}")


@pytest.fixture
def outcomes():
    outcomes = Outcomes()
    yield outcomes
    assert not outcomes.crashes, "\n".join(map(": ".join, outcomes.crashes.items()))
    assert outcomes["used"] and outcomes["refused"], "the mutants are all too mild or too wild"


def taken_apart(path):
    """A snapshot's manifest, and each chunk's description and bytes, by digest."""
    whole, chunks = path.read_bytes(), {}
    fields = json.loads(whole[-json.loads(whole[8:HEADER_BYTES])["manifest"]["shape"][0] :])
    with open_snapshot(path) as snapshot:
        for digest, ref in snapshot.manifest.refs().items():
            document = snapshot.get(ref)
            end = 8 + int.from_bytes(document[:8], "little")
            tensors = json.loads(document[8:end])
            meta = json.loads(tensors.pop("__metadata__")["tenuto"])
            chunks[digest.hex()] = {"meta": meta, "tensors": tensors, "data": document[end:]}
    return {"manifest": fields["manifest"], "chunks": chunks}


def put_together(parts):
    """With true checksums, or nothing would get past them. None if the parts are not there."""
    documents, refs = {}, {}
    try:
        for old, chunk in parts["chunks"].items():
            head = {"__metadata__": {"tenuto": json.dumps(chunk["meta"])}, **chunk["tensors"]}
            text = json.dumps(head).encode()
            ref = ChunkRef.of(document := len(text).to_bytes(8, "little") + text + chunk["data"])
            refs[old], documents[ref] = {"digest": ref.digest.hex(), "size": ref.size}, document
        manifest = json.loads(
            json.dumps(parts["manifest"]),
            object_hook=lambda it: refs.get(str(it.get("digest")), it),
        )
    except (TypeError, KeyError, AttributeError):
        return None
    table = [[ref.digest.hex(), ref.size] for ref in documents]
    text = json.dumps({"chunks": table, "manifest": manifest}).encode()
    data = b"".join(documents.values())
    return _header(len(data), ChunkRef.of(text)) + data + text


def chat(folder):
    def turn(index):
        return "hi", {"max_tokens": 2, "seed": 0, "idempotency_key": str(index)}

    settings = {"system": "Be brief.", "tools": [{"type": "function", "function": {"name": "f"}}]}
    return Kind(load_model(tiny_llama(folder)), turn, settings=settings)


def video(folder):
    def turn(index):
        return [np.full((4, 4, 3), index, np.uint8)] * 2, {"max_tokens": 2, "seed": 0}

    return Kind(load_model(tiny_smolvlm(folder)), turn, settings={"window": 128})


FUZZED = {"chat": chat, "video": video} | {name: KINDS[name] for name in ("gemma3", "lfm2")}


@pytest.mark.parametrize("name", FUZZED)
def test_a_snapshot_is_refused_or_can_be_used(name, outcomes, tmp_path):
    kind, path = FUZZED[name](tmp_path / "model"), tmp_path / "snapshot"

    def turn(session, index):
        content, options = kind.turn(index)
        session.send(content, **options)
        assert isinstance(session.messages, list)

    with tenuto.Engine(kind.model, memory="8MiB", keep_turns=1) as engine:
        with engine.session(**kind.settings) as session:
            for index in range(3):
                turn(session, index)
            session.save(path)
        for parts, changes in mutants(taken_apart(path), 50):
            if data := put_together(parts):
                path.unlink()
                path.write_bytes(data)
                with outcomes.of(changes), engine.load(path) as session:
                    session.rewind(1)
                    turn(session, 3)
                    session.reset()
                with outcomes.of(changes), engine.load(path) as session:
                    turn(session, 2)
                    session.fork("copy").delete()
        assert engine.stats().resident_bytes == 0
        engine._runtime.pool.audit()


@pytest.mark.parametrize("temperature", [0, 1])
def test_attention_state_that_is_not_numbers_fails_its_turn(tiny_model, tmp_path, temperature):
    with tenuto.Engine(tiny_model, memory="8MiB", prefix_cache=False) as engine:
        with engine.session() as session:
            session.send("hi", max_tokens=2)
            session.save(path := tmp_path / "snapshot")
        parts = taken_apart(path)
        for chunk in parts["chunks"].values():
            if "keys" in chunk["tensors"]:
                chunk["data"] = b"\xff" * len(chunk["data"])
        path.write_bytes(put_together(parts))
        with pytest.raises(tenuto.TenutoError, match="not finite"):
            engine.load(path).send("more", max_tokens=2, temperature=temperature)


DTYPES = ["<f2", ">f8", "<f16", "|b1", "<u8", "<U0", "<U3", "|S0", "|S999999", "<i0", "|O8", "<M8"]


def test_an_openpi_message_is_refused_or_is_an_observation(tmp_path, outcomes):
    write_settings(tmp_path, TINY)
    config = read_config(tmp_path)
    good = msgpack.unpackb(pack(observe(0)))
    good["observation/gripper_position"] = [{b"__npgeneric__": True, b"data": 0.5, b"dtype": "<f4"}]
    odd = [*DTYPES, b"", b"\xff" * 28, msgpack.ExtType(1, b""), msgpack.Timestamp(0)]
    for message, changes in mutants(good, 400, odd):
        with outcomes.of(changes):
            observation = parse(unpack(msgpack.packb(message)), config)
            assert observation.frames.dtype == torch.uint8 and np.isfinite(observation.state).all()


def test_a_payload_is_refused_or_is_the_tensor_that_it_describes(outcomes):
    buffer, good = IntermediateBuffer(), [bytes(range(24)), [2, 3, 2], "bfloat16"]
    odd = [
        "bool",
        "uint8",
        "complex64",
        "float8_e5m2",
        "qint8",
        b"",
        [24],
        [0, 5],
        [2.0, 6],
        [True],
    ]
    for fields, changes in mutants(good, 2000, odd):
        if len(fields) == 3:
            with outcomes.of(changes):
                slot = buffer.add("request", embeddings=Payload(*fields))
                tensor = buffer.gather([slot])[0]["embeddings"]
                buffer.remove(slot)
                assert tensor.shape == tuple(fields[1]) and tensor.nbytes == len(fields[0])
            assert len(buffer) == 0
