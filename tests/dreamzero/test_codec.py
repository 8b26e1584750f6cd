import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.errors import InvalidInput
from tenuto.serve.robot.codec import pack, unpack

theirs = pytest.importorskip("openpi_client.msgpack_numpy")


def test_what_the_real_client_packs_is_read():
    sent = {
        "image": np.arange(24, dtype=np.uint8).reshape(2, 4, 3)[:, ::2],
        "big-endian": np.array([1.5, 2], ">f8"),
        "scalar": np.float32(0.25),
        "scalars": list(np.arange(3.0, dtype=np.float32)),
        "prompt": np.str_("wipe the table"),
    }
    received = unpack(theirs.packb(sent))
    np.testing.assert_equal(received, sent)
    assert received["scalar"].dtype == np.float32


def test_a_reply_has_upstreams_bytes(vectors):
    reply = bytes.fromhex(vectors.wire["reply_0_hex"])
    assert pack(theirs.unpackb(reply)) == reply


@pytest.mark.parametrize(
    "change",
    [
        {b"dtype": "|O8"},
        {b"dtype": "<c8"},
        {b"dtype": "<f3"},
        {b"dtype": None},
        {b"data": b"short"},
        {b"shape": [2**60, 2**60]},
        {b"shape": [-1]},
        {b"shape": "wide"},
    ],
)
def test_an_undecodable_array_is_named(change):
    array = theirs.pack_array(np.zeros(2)) | change
    with pytest.raises(InvalidInput, match="joints cannot be decoded"):
        unpack(msgpack.packb({"joints": array}))


@pytest.mark.parametrize("frame", ["{}", b"", b"\xc1", b"\x01", b"\x81\x01\x02", b"\x91" * 5000])
def test_what_is_not_a_map_is_refused(frame):
    with pytest.raises(InvalidInput, match="send a msgpack map"):
        unpack(frame)


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_a_damaged_byte_gives_a_message_or_a_clear_error(place, byte):
    frame = bytearray(theirs.packb({"joints": np.zeros(2), "grip": np.int8(1), "prompt": "go"}))
    frame[place % len(frame)] = byte
    try:
        assert isinstance(unpack(bytes(frame)), dict)
    except InvalidInput as error:
        assert "openpi-client" in str(error)
