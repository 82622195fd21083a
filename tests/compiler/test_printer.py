import re
from pathlib import Path

from gradwire_graph.graph import apply
from gradwire_graph.printer import show
from gradwire_graph.transforms import Expansion, value_and_grad
from gradwire_proto.dtypes import FLOAT64
from gradwire_proto.spec import Spec
from gradwire_server.compiler import simplify

INTERNALS = Path(__file__).parents[2] / "docs" / "internals.md"


def test_the_graphs_in_the_docs_are_what_the_printer_gives(traced):
    def loss(w, x, y):
        return apply("square", apply("tanh", (x @ w.reshape((50, 1))).reshape(y.shape)) - y).reduce("sum", 0)

    forward, backward, *_ = re.findall(r"```text\n(.*?)\n```", INTERNALS.read_text(), re.DOTALL)
    function = traced(loss, *[Spec(shape, FLOAT64) for shape in [(50,), (100_000, 50), (100_000,)]])
    assert show(function) == forward
    assert show(value_and_grad(function, [0], Expansion(simplify.RULES))).endswith(backward)
