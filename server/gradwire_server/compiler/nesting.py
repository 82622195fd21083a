"""The tasks of loops and branches. A small loop is one kernel, and any other body is an executable of its own."""

import functools
from collections.abc import Callable, Sequence

from gradwire_graph.control.cond import Cond
from gradwire_graph.control.scan import Scan
from gradwire_graph.graph import Function, Node, Step
from gradwire_graph.ops.sources import Constant
from gradwire_proto.dtypes import BOOL
from gradwire_server.compiler.executable import Buffer, Executable, Memory, Target
from gradwire_server.compiler.inline import inline
from gradwire_server.compiler.item_totals import Carry
from gradwire_server.compiler.kernel import TURN
from gradwire_server.compiler.loop_kernels import LoopKernel, loop_kernel
from gradwire_server.compiler.task_list import TaskList, viewed
from gradwire_server.compiler.tasks import (
    Along,
    Binding,
    Kind,
    Nested,
    Value,
    View,
    compose,
    fixed,
    identity,
    squeeze,
    unlink,
)


class Nesting:
    def __init__(
        self,
        tasks: TaskList,
        target: Target,
        translate_body: Callable[[Function], TaskList],
        compile_body: Callable[[Function], Executable],
    ) -> None:
        """The constants of a body that is translated join those of `tasks`."""
        self._tasks, self._target = tasks, target
        self._translate_body, self._compile_body = translate_body, compile_body

    def scan(self, step: Step, op: Scan) -> None:
        function, constants = op.function.function, len(self._tasks.constants)
        is_innermost = not any(isinstance(each[0].op, Scan | Cond) for each in function.steps)
        if is_innermost and op.length > 1 and all(node.spec.size for node in (*step[0].inputs, *step)):
            body = self._translate_body(function)
            carries = [Carry(*pair) for pair in zip(body.inputs[: op.carries], body.outputs, strict=False)]
            kernel = loop_kernel(inline(body.tasks), carries, op.length, self._target)
            unlink(body.tasks)
            if kernel:
                self._scan_by_kernel(step, op, body, kernel)
                return
            del self._tasks.constants[constants:]
        self._scan_by_calls(step, op)

    def _scan_by_kernel(self, step: Step, op: Scan, body: TaskList, kernel: LoopKernel) -> None:
        """Each launch leaves the carries in new values, for the next one to start from."""
        tasks, inputs, carries, shared = self._tasks, step[0].inputs, op.carries, op.carries + op.sliced
        parts = kernel.parts
        stacks = dict(zip(body.inputs[carries:shared], inputs[carries:shared], strict=True))
        stacks |= zip(body.outputs[carries:], step[carries:], strict=True)
        wholes = dict(zip(body.inputs[shared:], inputs[shared:], strict=True))
        for node in step[carries:]:
            tasks.value(node).row_major = kernel.task.row is None  # or else the items should lie side by side
        stacked_parts = {
            parts[value]: Value((op.length, *parts[value].shape), value.dtype, row_major=True)
            for value in body.outputs[carries:]
            if value in parts
        }

        def outside(states: dict[Value, Value], turn: Along, view: View) -> View:
            if view.value in stacks:
                return self._within(stacks[view.value], view, turn)
            if view.value in wholes:
                return self._within(wholes[view.value], view)
            if view.value in stacked_parts:
                return View(stacked_parts[view.value], (op.length, *view.shape), (turn, *view.position))
            return view._replace(value=states.get(view.value, view.value))

        ends = [parts.get(value, value) for value in body.inputs[:carries] + body.outputs[:carries]]
        state = [
            self._first_parts(node, parts[value].shape[0]) if value in parts else tasks.row_major(node)
            for value, node in zip(body.inputs[:carries], inputs, strict=False)
        ]
        for done in range(0, op.length, kernel.turns_per_launch):
            following = [Value(value.shape, value.dtype, row_major=True) for value in state]
            turn = Along(TURN, op.length - 1 - done, -1) if op.reverse else Along(TURN, done)
            turns = min(kernel.turns_per_launch, op.length - done)
            states = dict(zip(ends, state + following, strict=True))
            tasks.tasks.append(kernel.launch(turns, functools.partial(outside, states, turn)))
            state = following

        for value, node, last in zip(body.outputs, step, state, strict=False):
            tasks.views[node] = self._total(last, 0, node) if value in parts else viewed(last, node.shape)
        for value, node in zip(body.outputs[carries:], step[carries:], strict=True):
            if value in parts:
                tasks.views[node] = self._total(stacked_parts[parts[value]], 1, node)

    def _first_parts(self, node: Node, items: int) -> Value:
        """Parts whose sum is the node: the first item has all of it, and the others zero."""
        tasks, (space, loops) = self._tasks, squeeze(node.shape)
        parts = Value((items, *space), node.dtype, row_major=True)
        tasks.add(Kind.PART, Constant(node.dtype, bytes(node.dtype.itemsize)), parts.shape, [], [parts.whole()])
        first = parts.whole().through((fixed(0), *identity(len(space))))
        tasks.add(Kind.PART, None, space, [tasks.views[node].through(loops)], [first], "add")
        return parts

    def _total(self, parts: Value, axis: int, node: Node) -> View:
        """The node's view, as their sum along the axis of the items."""
        total = Value(shape := squeeze(node.shape)[0], parts.dtype)
        space = (*shape[:axis], parts.shape[axis], *shape[axis:])
        loops = identity(len(space))
        kept = View(total, shape, loops[:axis] + loops[axis + 1 :])
        self._tasks.add(Kind.ELEMENTWISE, None, space, [View(parts, space, loops)], [kept], "add")
        return viewed(total, node.shape)

    def _within(self, node: Node, view: View, *turn: Along) -> View:
        """A body's view of one of its inputs or outputs, as a view of the node, or of the node's row for a turn."""
        shape, axes = squeeze(node.shape[len(turn) :])
        if view.shape == shape and not view.is_picked:
            return self._tasks.views[node].through((*turn, *compose(axes, view.position)))
        return View(self._tasks.row_major(node), (*node.shape[: len(turn)], *view.shape), (*turn, *view.position))

    def _scan_by_calls(self, step: Step, op: Scan) -> None:
        """The carries stay in the op's results. Each turn writes their next values elsewhere, and then copies them."""

        def rows(node: Node, value: Value) -> Binding:
            size = node.spec.nbytes // op.length
            return Binding(value, (op.length - 1) * size, -size) if op.reverse else Binding(value, 0, size)

        inputs, carries, shared = step[0].inputs, op.carries, op.carries + op.sliced
        state = [Binding(self._new_stored(node)) for node in step[:carries]]
        for first, (value, _, _) in zip(inputs, state, strict=False):
            if first.spec.size:
                source = self._tasks.views[first].through(squeeze(first.shape)[1])
                self._tasks.add(Kind.PART, None, value.shape, [source], [value.whole()])
        following = [Binding(Value(value.shape, value.dtype)) for value, _, _ in state]
        sliced = [rows(node, self._stored(node)) for node in inputs[carries:shared]]
        reads = state + sliced + [Binding(self._stored(node)) for node in inputs[shared:]]
        writes = following + [rows(node, self._new_stored(node)) for node in step[carries:]]
        calls, body = [self._call(op.function.function, reads + writes)], op.function.function
        if carries:
            calls.append(self._call(Function(body.inputs[:carries], (), body.inputs[:carries]), following + state))
        self._nest(Nested(tuple(calls), op.length), reads, state + writes)

    def cond(self, step: Step, op: Cond) -> None:
        reads = [Binding(self._stored(node)) for node in step[0].inputs]
        writes = [Binding(self._new_stored(node)) for node in step]
        calls = tuple(self._call(each.function, reads[1:] + writes) for each in (op.if_true, op.if_false))
        self._nest(Nested(calls, condition=reads[0].value), reads, writes)

    def _call(self, function: Function, arguments: list[Binding]) -> tuple[Executable, tuple[Binding, ...]]:
        """Its arena is a value of ours, and its constants join ours. No stage of ours is using the scratch memory."""
        executable = self._compile_body(function)
        arena = Value((executable.arena_bytes,), BOOL)
        constants = Buffer(Memory.CONSTANTS, len(executable.constants), len(self._tasks.constants))
        self._tasks.constants += executable.constants
        others = Buffer(Memory.SCRATCH, executable.scratch_bytes), constants, Buffer(Memory.FAULTS, 0)
        return executable, (Binding(arena), *[Binding(Value((), BOOL, buffer)) for buffer in others], *arguments)

    def _nest(self, op: Nested, reads: Sequence[Binding], writes: Sequence[Binding]) -> None:
        self._tasks.add(Kind.NESTED, op, (), [x.value.whole() for x in reads], [x.value.whole() for x in writes])

    def _stored(self, node: Node) -> Value:
        return self._tasks.row_major(node) if node.spec.size else Value((0,), node.dtype)

    def _new_stored(self, node: Node) -> Value:
        self._tasks.value(node)
        return self._stored(node)
