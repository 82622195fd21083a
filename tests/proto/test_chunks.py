import numpy as np
import pytest

from gradwire_proto import chunks
from gradwire_proto.dtypes import contents_of
from gradwire_proto.v1 import service_pb2


@pytest.mark.parametrize("size", [1, 126, 127, 128, 129, 16383, 16384, chunks.CHUNK_BYTES])
@pytest.mark.parametrize("kind", [service_pb2.ComputeLargeRequest, service_pb2.ComputeLargeResponse])
def test_framing_by_hand_gives_what_protobuf_gives(kind, size):
    array = np.arange(size).astype(np.uint8)
    message = kind(chunk=array.tobytes()).SerializeToString()
    assert list(chunks.split([array.data])) == [message]
    assert chunks.payload(message) == array.tobytes()


@pytest.mark.parametrize("message", [b"", b"\x0a", b"\x0a\x02a", b"\x0a\x01a\x0a\x01b", b"\x12\x00"])
def test_anything_but_one_chunk_is_left_to_protobuf(message):
    assert chunks.payload(message) is None


def test_arrays_survive_splitting_and_assembly():
    arrays = [np.arange(300_000.0).reshape(3, -1), np.empty((0, 2)), np.array(7, "bfloat16")]
    copies = [np.empty_like(array) for array in arrays]
    assembler = chunks.Assembler(map(contents_of, copies))
    for message in chunks.split(map(contents_of, arrays)):
        assert assembler.missing > 0
        assembler.add(chunks.payload(message))
    assert assembler.missing == 0
    assert all(map(np.array_equal, copies, arrays))
