"""From a loss and its arguments to the request for its value and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwire._arguments import flag
from gradwire._functions.arguments import Arguments
from gradwire._functions.program import Program, Result, Results
from gradwire._functions.signatures import Traced
from gradwire._trace.recorder.invalid import Invalid
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.transforms.derivatives import arranged, checked_loss, no_gradient, split_aux
from gradwire._trace.transforms.derived_fields import with_derived_fields
from gradwire._trace.transforms.staging import as_result
from gradwire._trace.trees import LEAF, Structure, flatten
from gradwire.numpy._lists import is_one_array
from gradwire_graph.loss import OP
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import InvalidArgumentError


class Loss(Program):
    """It has a call of its own on the wire, where the server adds the backward pass."""

    def __init__(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool = False,
        *,
        with_value: bool,
        retrace: bool = True,
        invalid: Invalid = "raise",
    ) -> None:
        super().__init__(OP, function, argnums=argnums, retrace=retrace, invalid=invalid)
        self._has_aux, self._with_value = flag(OP, "has_aux", has_aux), with_value
        self.__name__ = f"{'value_and_grad' if with_value else 'grad'} of {getattr(function, '__name__', 'a loss')}"

    def _variable(self, argument: Any) -> tuple[list[Any], Structure]:
        if is_one_array(argument):
            return [argument], LEAF
        leaves, structure = flatten(argument)
        return (leaves, structure) if structure.keys or isinstance(argument, dict) else ([argument], LEAF)

    def _constant(self, argument: Any) -> tuple[list[Any], Structure]:
        """Arrays in a container are plain NumPy to the loss, as long as it is traced on every call."""
        return ([argument], LEAF) if self._traces is None else super()._constant(argument)

    def _record(self, trace: Trace, arguments: Arguments, leaves: list[Any]) -> Traced:
        positions = self._argnums.positions(OP, arguments.count)
        numbers = arguments.build(range(len(leaves)))
        variables = [number for position in positions for number in flatten(numbers[position])[0]]
        for number in variables:
            if leaves[number].dtype not in INEXACT:
                raise InvalidArgumentError(no_gradient(f"{OP}: {arguments.name(number)}", leaves[number].dtype))

        trace.order = 1

        def loss(*args: Any, **kwargs: Any) -> Any:
            given = [with_derived_fields(x) if position in positions else x for position, x in enumerate(args)]
            return self._function(*given, **kwargs)

        value, aux = split_aux(arguments.call(loss, leaves), self._has_aux)
        others, aux_structure = flatten(aux)
        outputs = [checked_loss(value), *map(as_result, others)]
        inputs = {number: index for index, number in enumerate(arguments.inputs)}
        are_arrays = [x._array for x in (*outputs, *[as_result(leaves[each]) for each in variables])]
        encoded = trace.finish([x._node for x in outputs]).encode(OP, [inputs[number] for number in variables])

        # The server sends the outputs, and then the gradients.
        sent = [Result(index, is_array) for index, is_array in enumerate(are_arrays)]
        gradients = iter(sent[len(outputs) :])
        trees = {position: arguments.structures[position].build(gradients) for position in positions}
        aux = [aux_structure.build(sent[1:])] if self._has_aux else []
        results, structure = flatten(
            arranged(sent[0], aux, self._argnums.pick(trees, arguments.count), self._with_value)
        )
        return Traced(encoded, Results(structure, results))
