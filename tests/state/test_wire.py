"""Held results as a client in another language sees them, and as another token does not."""

import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import json_format
from numpy.testing import assert_array_equal

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_proto.v1 import tensor_pb2
from tests.support import wire
from tests.support.servers import bare_stub, serving

X = np.arange(3.0)
NAME, OTHER_NAME = b"a" * 16, b"b" * 16
MIB = 1 << 20


@pytest.fixture
def server(cpu_backend, tmp_path):
    (tokens := tmp_path / "tokens").write_text("mine\ntheirs\n")
    with serving(cpu_backend, token_file=tokens, max_held_bytes=4 * MIB + 8192) as running:
        yield running


@pytest.fixture
def ask(server):
    with bare_stub(server.address) as stub:

        def ask(call, token="mine"):
            metadata = [("authorization", f"Bearer {token}")]
            return stub.Compute(pb.ComputeRequest(calls=[call]), timeout=60, metadata=metadata).results[0]

        yield ask


def holding(positions=(1,), **names):
    """The sum of the squares of X, and its gradient."""
    call = wire.traced_call(lambda x: np.sum(x * x), X)
    call.MergeFrom(pb.Call(hold=positions, names={"name": NAME} | names))
    return call


def fetching(name=NAME, position=1, like=X, call=0, **names):
    tensor = wire.tensor(like, held_result=tensor_pb2.HeldResult(call=call, position=position))
    return pb.Call(fetch={"inputs": [tensor]}, names={"reads": [name]} | names)


def test_a_result_is_held_fetched_and_released(ask):
    assert wire.array(ask(holding())) == 5
    assert_array_equal(wire.array(ask(fetching())), 2 * X)
    error = ask(fetching(releases=[{"name": NAME, "positions": [1]}])).error
    assert (error.reason, error.cache_keys) == (pb.REASON_NOT_HELD, [NAME])


def test_the_documented_calls(ask):
    section = (Path(__file__).parents[2] / "docs/protocol.md").read_text().partition("## Held results")[2]
    first, second, fetch = [
        json_format.Parse(text, pb.Call()) for text in re.findall(r"```json\n(.*?)```", section, re.S)
    ]
    assert ask(first) == ask(second) == pb.Result()
    assert wire.array(ask(fetch)).tolist() == [81, 256]
    assert ask(second).error.cache_keys == [first.names.name]


def test_a_release_may_overtake_its_call(ask, server):
    ask(fetching(releases=[{"name": NAME}]))
    assert wire.array(ask(holding())) == 5
    assert server.server.held.nbytes == 0


def test_a_call_for_another_server_does_nothing(ask, server):
    error = ask(holding(server_id=b"elsewhere")).error
    assert (error.reason, error.server_id) == (pb.REASON_NOT_HELD, server.server.held.results.server_id)
    assert server.server.programs.compiles == 0


def test_another_token_can_neither_read_nor_release_nor_notice_a_result(ask, server):
    def seen_by_the_other():
        with gradwire.Client(server.address, token="theirs") as other:
            usage = other.describe().usage
        wrong_shape = fetching(like=X[:1], releases=[{"name": NAME}])
        return ask(fetching(), "theirs"), ask(wrong_shape, "theirs"), usage["held_bytes"]

    before = seen_by_the_other()
    ask(holding())
    assert seen_by_the_other() == before
    assert_array_equal(wire.array(ask(fetching())), 2 * X)


def test_results_count_against_their_own_clients_share(server):
    with (
        gradwire.Client(server.address, token="mine") as modest,
        gradwire.Client(server.address, token="theirs") as greedy,
    ):
        x = np.zeros(MIB // 8)
        kept = modest.function(np.cos, hold=True)(x)
        many = [greedy.function(np.sin, hold=True)(x) for _ in range(5)]
        assert [each.describe().usage["held_bytes"] // MIB for each in (modest, greedy)] == [1, 3]
        del kept, many


def with_key(call):
    call.fetch.inputs[0].cache_key = OTHER_NAME
    return call


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: holding([2]), "positions from 0 to 1"),
        (lambda: holding([-1]), "positions from 0 to 1"),
        (lambda: holding([1, 0]), "each once and in order"),
        (lambda: holding(name=b"short"), "name of a call has 5 bytes"),
        (lambda: holding(releases=[{}]), "name of a call has 0 bytes"),
        (lambda: fetching(call=1), "refers to call 1, but reads has 1"),
        (lambda: fetching(like=np.float32(X)), "but its held result is"),
        (lambda: fetching(like=gradwire.Spec((-1,), float)), "input 0"),
        (lambda: with_key(fetching()), "both a held_result and a cache_key"),
        (lambda: pb.Call(fetch={}), "one or more inputs"),
        (lambda: pb.Call(fetch={"inputs": [wire.tensor(X)]}), "each with a held_result"),
        (lambda: pb.Call(inverse_grad=wire.inverse_call(np.eye(2)).inverse_grad, hold=[0]), "only value_and_grad and"),
    ],
)
def test_a_wrong_call_is_refused_in_words(ask, call, words):
    ask(holding())
    error = ask(call()).error
    assert error.reason == pb.REASON_INVALID_ARGUMENT
    assert words in error.message
