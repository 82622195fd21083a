"""Traces a loss. It has a call of its own on the wire, which names the inputs to differentiate by."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire._arguments import Argnums
from gradwire._functions.arguments import Arguments
from gradwire._functions.results import ResultLeaf, Results
from gradwire._functions.signatures import Traced
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.transforms.derivatives import arranged, checked_loss, no_gradient, split_aux
from gradwire._trace.transforms.derived_fields import with_derived_fields
from gradwire._trace.transforms.staging import as_result
from gradwire._trace.trees import flatten
from gradwire_graph.loss import OP
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import InvalidArgumentError


class LossRecorder(NamedTuple):
    function: Callable[..., Any]
    argnums: Argnums
    has_aux: bool
    with_value: bool

    def record(self, trace: Trace, arguments: Arguments, leaves: list[Any]) -> Traced:
        positions = self.argnums.positions(OP, arguments.count)
        numbers = arguments.build(range(len(leaves)))
        variables = [number for position in positions for number in flatten(numbers[position])[0]]
        for number in variables:
            if leaves[number].dtype not in INEXACT:
                raise InvalidArgumentError(no_gradient(f"{OP}: {arguments.name(number)}", leaves[number].dtype))

        trace.order = 1

        def loss(*args: Any, **kwargs: Any) -> Any:
            given = [with_derived_fields(x) if position in positions else x for position, x in enumerate(args)]
            return self.function(*given, **kwargs)

        value, aux = split_aux(arguments.call(loss, leaves), self.has_aux)
        others, aux_structure = flatten(aux)
        outputs = [checked_loss(value), *map(as_result, others)]
        inputs = {number: index for index, number in enumerate(arguments.inputs)}
        are_arrays = [x._array for x in (*outputs, *[as_result(leaves[each]) for each in variables])]
        encoded = trace.finish([x._node for x in outputs]).encode(OP, [inputs[number] for number in variables])

        # The server sends the outputs, and then the gradients.
        sent = [ResultLeaf(index, is_array) for index, is_array in enumerate(are_arrays)]
        gradients = iter(sent[len(outputs) :])
        trees = {position: arguments.structures[position].build(gradients) for position in positions}
        aux = [aux_structure.build(sent[1:])] if self.has_aux else []
        results, structure = flatten(arranged(sent[0], aux, self.argnums.pick(trees, arguments.count), self.with_value))
        return Traced(encoded, Results(structure, results))
