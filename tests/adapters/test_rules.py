"""A rule follows from the names of its call's tensors, so every call must keep to that scheme."""

import pytest

from gradwire._adapters.rules import Rule
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_proto.dtypes import FLOAT16, FLOAT32
from gradwire_proto.spec import Spec


@pytest.mark.parametrize(
    ("name", "options", "outputs", "kept"),
    [
        ("inverse_grad", {}, "y", "y"),
        ("qr_grad", {}, "qr", "qr"),
        ("qr_grad", {"without": "q"}, "r", "rx"),
        ("lu_unpack_grad", {}, "lu", ""),
        ("lu_grad", {}, "plu", "plu"),
        ("solve_grad", {}, "y", "xy"),
        ("slogdet_grad", {}, "sl", "x"),
        ("reduce_grad", {"kind": "sum", "axes": (0,)}, "y", ""),
        ("reduce_grad", {"kind": "prod", "axes": (0,)}, "y", "x"),
    ],
)
def test_a_backward_keeps_only_what_its_call_reads(name, options, outputs, kept):
    assert "".join(Rule.of(name, **options).keep("xb", outputs)) == kept


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_call_names_at_most_one_input_and_some_cotangent(name):
    tensors = GRADIENTS[name].tensors
    assert len({"x", "a"}.intersection(tensors)) <= 1
    assert any(tensor.endswith("_grad") for tensor in tensors)


def test_the_axes_of_vmap_shift_the_attributes():
    tensors = {"x": Spec((2, 3, 4, 5), FLOAT32), "out_grad": Spec((2, 3, 5), FLOAT32)}
    assert Rule.of("reduce_grad", kind="sum", axes=(0,)).op_for(tensors, mapped=2).axes == (2,)
    diagonal = Rule.of("fill_diagonal_grad", offset=0, wrap=False, batch_dims=0)
    assert diagonal.op_for({"out_grad": tensors["x"]}, mapped=2).batch_dims == 2


def test_an_unread_input_takes_the_dtype_of_the_outputs():
    factor = Spec((3, 3), FLOAT32)
    tensors = Rule.of("qr_grad").tensors([Spec((3, 3), FLOAT16)], [factor, factor], [None, factor])
    assert tensors == {"q": factor, "r": factor, "r_grad": factor, "x": factor}
