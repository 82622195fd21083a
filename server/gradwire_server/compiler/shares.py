"""Each block of a GPU's unrolled kernel leaves its own share of every total. An ordinary reduction combines them."""

from gradwire_graph.checks import Shape
from gradwire_server.compiler.expressions import write_body
from gradwire_server.compiler.kernel import PAIR_COLUMN, PAIR_ROW, ROW, Form
from gradwire_server.compiler.tasks import Along, Kind, Task, Value, View, identity
from gradwire_server.compiler.unroll import Result, Unroller


class Shares:
    """Of the kernels that have these loops. A share's own axes come first, and then its total's."""

    def __init__(self, form: Form, space: Shape) -> None:
        self._form, self._space = form, space
        self._share_loops = {ROW: 0} if form is Form.ROWS else {PAIR_ROW: 0, PAIR_COLUMN: 1}
        self._row = ROW if form is Form.ROWS else PAIR_ROW
        self._values: dict[Value, tuple[Value, Result]] = {}  # by the total, with its first result

    def kernel(self, unroller: Unroller, results: list[Result]) -> Task:
        return unroller.finish(self._form, self._space, self._row, list(map(self._redirected, results)))

    def _redirected(self, result: Result) -> Result:
        if not result.combine or result.picked:
            return result
        total, shape, position = result.view
        moving = {along.loop for along in position}
        loops = [share_loop for loop, share_loop in self._share_loops.items() if loop not in moving]
        if total not in self._values:
            # A block writes a long axis in one piece, and without one it writes all of its share in one piece.
            is_small = not moving & self._share_loops.keys()
            share = Value((*[self._space[loop] for loop in loops], *shape), total.dtype, row_major=is_small)
            self._values[total] = share, result
        share = self._values[total][0]
        return result._replace(view=View(share, share.shape, (*map(Along, loops), *position)))

    def combinings(self, origins: tuple[int, ...]) -> list[Task]:
        """The reductions that make each total from its shares."""
        tasks = []
        for total, (share, ((_, shape, position), _, _, combine, *_)) in self._values.items():
            axes = identity(len(share.shape))[len(share.shape) - len(shape) :]
            rows = [axis.loop for axis, along in zip(axes, position, strict=True) if along.loop == self._row]
            task = Task(Kind.ELEMENTWISE, None, share.shape, [share.whole()], [View(total, shape, axes)], combine)
            task.row, task.origins = rows[0] if rows else None, origins
            write_body(task, ())
            tasks.append(task)
        return tasks
