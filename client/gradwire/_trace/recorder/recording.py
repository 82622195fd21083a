"""What a trace leaves behind, and how that is written for the wire."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.user_code.places import SourcePlace
from gradwire_graph.graph import Function, Node
from gradwire_graph.loss import estimated_cost, plan_program
from gradwire_graph.ops.shape_ops import Reshape, Slice
from gradwire_graph.wire.graphs import GraphWriter, origins_of
from gradwire_graph.wire.losses import TracedPlan, digest_of
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec

_TO_SCALAR = Reshape(())


class Argument(NamedTuple):
    """The source of an input that each call fills anew."""

    number: int


class Encoded(NamedTuple):
    plan: TracedPlan
    sources: list[Any]  # of each input: an Argument, an array or a Held
    places: list[SourcePlace]  # of each step


class Recording(NamedTuple):
    function: Function
    sources: list[Any]  # of each input: an Argument, an array, a Held, or the bytes of one number
    places: list[SourcePlace]  # by the origin of a node

    def encode(self, op: str, wrt: Sequence[int] = ()) -> Encoded:
        """With gradients by these inputs, and without the inputs that nothing reads.

        The numbers of each dtype travel as one vector, and the graph starts with the steps that take it apart.
        """
        function, variables = self.function, [self.function.inputs[index] for index in wrt]
        used = {*function.outputs, *variables, *[node for step in function.steps for node in step[0].inputs]}
        inputs: dict[Node, Any] = {}
        vectors: defaultdict[DType, dict[Node, bytes]] = defaultdict(dict)
        for node, source in zip(function.inputs, self.sources, strict=True):
            if node in used:
                (vectors[node.dtype] if type(source) is bytes else inputs)[node] = source

        value_numbers = {node: index for index, node in enumerate(inputs)}
        specs, sources = [node.spec for node in inputs], list(inputs.values())
        writer, origins = GraphWriter(len(inputs) + len(vectors)), []
        for dtype, numbers in vectors.items():
            for index, node in enumerate(numbers):
                element = writer.add(Slice((index,), (1,), (1,)), [len(specs)])
                value_numbers[node] = writer.add(_TO_SCALAR, [element])
                origins += [node.origin] * 2
            specs.append(Spec((len(numbers),), dtype))
            sources.append(np.frombuffer(b"".join(numbers.values()), dtype))
        writer.add_steps(function.steps, value_numbers)
        origins += origins_of(function.steps)
        graph = writer.finish([value_numbers[node] for node in function.outputs])

        plan = plan_program(
            TracedPlan,
            op,
            specs,
            [node.spec for node in (*function.outputs, *variables)],
            estimated_cost(function, wrt).work,
            max([len(spec.shape) for spec in specs], default=0),
            graph=graph,
            digest=digest_of(graph),
            wrt=tuple([value_numbers[node] for node in variables]),
        )
        return Encoded(plan, sources, [self.places[origin] for origin in origins])
