"""Takes masks into and out of loops, branches and checkpoints.

A body is written out three times, each with masks as further inputs. The first finds what varies in its outputs, the
second what is used of its inputs, and the third has the guards. For a loop, the masks of a carry are carries too:

    1. forwards:   (carry, varies) → (carry, varies), and both are stacked
    2. backwards:  used → used, from the rows of 1, and it is stacked
    3. forwards:   carry → carry with guards, from the masks in the rows of 1 and 2
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradwire_graph.autodiff import varies
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import Checkpoint
from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.graph import Function, Node, Step, apply
from gradwire_graph.subgraph import HigherOrder
from gradwire_proto.dtypes import BOOL

# From a body, and the numbers of its inputs that vary, one of the three functions above. After the body's inputs, each
# takes the `varies` of those inputs and then their `at_pole`. The last two then take what is used of each float output.
Masked = Callable[[Function, Sequence[int]], Function]


class Marks(NamedTuple):
    """What is known of a node's elements from the steps before it."""

    varies: Node
    at_pole: Node  # where it is not finite because of a pole, as in 1/x, and not because it has overflowed


def float_outputs(function: Function) -> list[int]:
    return [index for index, node in enumerate(function.outputs) if varies(node)]


def border_of(step: Step, marks: Mapping[Node, Marks]) -> "Border | None":
    """`marks` has those of the inputs that vary."""
    if isinstance(step[0].op, Scan):
        return _LoopBorder(step, marks)
    return Border(step, marks) if isinstance(step[0].op, Cond | Checkpoint) else None


class Border:
    """Of a step that runs its body once. Call its methods in order."""

    def __init__(self, step: Step, marks: Mapping[Node, Marks]) -> None:
        op = step[0].op
        assert isinstance(op, HigherOrder)
        self._op, self._step, self._inputs = op, step, step[0].inputs
        body = next(iter(op.subgraphs().values())).function
        self._first = len(self._inputs) - len(body.inputs)  # a condition is no input of the body
        carries = op.carries if isinstance(op, Scan) else 0
        self._wrt = [
            index
            for index, x in enumerate(self._inputs[self._first :])
            if varies(x) and (x in marks or index < carries)
        ]
        self._outputs = float_outputs(body)
        self._variables = [self._inputs[self._first + index] for index in self._wrt]
        given = [marks.get(x) or Marks(_nowhere(x), _nowhere(x)) for x in self._variables]
        self._marks = [each.varies for each in given] + [each.at_pole for each in given]
        # Nothing is differentiated through the masks.
        self._values = [apply("stop_gradient", x) if x in marks else x for x in self._inputs]
        self._used: list[Node] = []

    def marks(self, marking: Masked) -> dict[Node, Marks]:
        """Those of the step's results."""
        masks, count = self._marks_of_outputs(marking), len(self._outputs)
        results = [self._step[index] for index in self._outputs]
        return {x: Marks(*pair) for x, *pair in zip(results, masks, masks[count:], strict=False) if varies(x)}

    def uses(self, using: Masked, used: Mapping[Node, Node]) -> dict[int, Node]:
        """What is used of the step's inputs, by their numbers, given what is used of its results."""
        self._used = [used.get(self._step[index]) or _nowhere(self._step[index]) for index in self._outputs]
        return {self._first + index: mask for index, mask in zip(self._wrt, self._uses_of_inputs(using), strict=True)}

    def guarded(self, guarding: Masked, inputs: Sequence[Node]) -> Step:
        """The step's results, from the guarded copies of its inputs."""
        return self._call(guarding, *inputs, *self._marks, *self._used)

    def _marks_of_outputs(self, marking: Masked) -> Sequence[Node]:
        return self._call(marking, *self._values, *self._marks)[len(self._step) :]

    def _uses_of_inputs(self, using: Masked) -> Sequence[Node]:
        return self._call(using, *self._values, *self._marks, *self._used)

    def _call(self, masked: Masked, *arguments: Node) -> Step:
        return self._op.with_functions(lambda body: masked(body, self._wrt)).results(*arguments)


class _LoopBorder(Border):
    _op: Scan
    # For the arguments of a masked body that are carries, by their positions, a row for each turn.
    _history: dict[int, Node]

    def guarded(self, guarding: Masked, inputs: Sequence[Node]) -> Step:
        op, loop = self._op, self._loop(self._op.reverse)
        masks = {position: rows for position, rows in self._history.items() if position >= len(inputs)}
        arguments = [*self._entered(loop, inputs, masks), *map(loop.row_of, self._used)]
        outputs = loop.graph.replay(guarding(op.function.function, self._wrt), arguments)
        return loop.finish(outputs[: op.carries], outputs[op.carries :])

    def _marks_of_outputs(self, marking: Masked) -> Sequence[Node]:
        op, loop = self._op, self._loop(self._op.reverse)
        arguments = self._entered(loop, self._values, {})
        outputs = loop.graph.replay(marking(op.function.function, self._wrt), arguments)
        roles = [*range(len(self._step)), *self._outputs, *self._outputs]
        following = {position: x for position, x in enumerate(outputs) if roles[position] < op.carries}
        rows = {position: x for position, x in enumerate(outputs) if position not in following}
        carried = [position for position, role in enumerate(self._roles) if role < op.carries]
        rows |= {len(outputs) + position: arguments[position] for position in carried}
        results = loop.finish_by_index(following, rows)
        self._history = {position: results[len(outputs) + position] for position in carried}
        return [results[position] for position in range(len(self._step), len(outputs))]

    def _uses_of_inputs(self, using: Masked) -> Sequence[Node]:
        """It also leaves in `_used`, for each carry, what is used of its next value on each turn."""
        op, loop, count = self._op, self._loop(not self._op.reverse), len(self._inputs)
        carried = sum(index < op.carries for index in self._outputs)
        used = [*map(loop.carry, self._used[:carried]), *map(loop.row_of, self._used[carried:])]
        arguments = [*self._entered(loop, self._values, self._history), *used]
        found = loop.graph.replay(using(op.function.function, self._wrt), arguments)
        following, rows = {}, dict(enumerate(used[:carried], count))
        for index, mask in zip(self._wrt, found, strict=True):
            if index < op.carries:
                following[index] = mask
            elif index < op.carries + op.sliced:
                rows[index] = mask
            else:
                following[index] = loop.carry(_nowhere(self._inputs[index])) | mask
        results = loop.finish_by_index(following, rows)
        self._used[:carried] = [results[count + position] for position in range(carried)]
        return [results[index] for index in self._wrt]

    @property
    def _roles(self) -> list[int]:
        """For each input and each mark, the number of the input that it goes with."""
        return [*range(len(self._inputs)), *self._wrt, *self._wrt]

    def _loop(self, reverse: bool) -> Loop:
        return Loop(self._step[0].graph, self._op.length, reverse)

    def _entered(self, loop: Loop, inputs: Sequence[Node], history: Mapping[int, Node]) -> list[Node]:
        """The inputs and their marks, inside the loop. Those that have a history come from there."""
        return [
            loop.row_of(history[position]) if position in history else self._op.enter(loop, role, x)
            for position, (role, x) in enumerate(zip(self._roles, [*inputs, *self._marks], strict=True))
        ]


def _nowhere(like: Node) -> Node:
    return like.graph.full(like.shape, False, BOOL)
