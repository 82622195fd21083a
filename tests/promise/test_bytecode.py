"""What tracing reads from running code stays the same once Python has specialised that code."""

import sys

import numpy as np

from gradwire._trace.bytecode import running

# Python specialises a function after a few calls, and the instructions of a loop after a few turns.
CALLS = 40


def test_a_loss_keeps_its_graph_and_its_inputs(local):
    def loss(u):
        total = 0.0
        for _ in range(5):
            total = total + u[np.array(1), [0, 1]].sum() + sum([u, u], 1.5).sum()
        return total

    for _ in range(CALLS):
        np.testing.assert_array_equal(local.grad(loss)(np.ones((2, 2))), [[10, 10], [15, 15]])
    assert len({(tuple(node.spec for node in each.inputs), len(each.steps)) for each in local.graphs}) == 1


def test_an_expression_keeps_its_number_and_its_instruction():
    seen = set()

    class Spy:
        def note(self, *_):
            frame = sys._getframe(1)
            seen.add((running.expression_numbers(frame.f_code)[frame.f_lasti], running.attribute_being_read(frame)))

        __getitem__ = __abs__ = note
        dtype = property(note)

    def look(x):
        return x[0, 1], x[0, 1], abs(x), x.dtype, x.note()

    for _ in range(CALLS):
        look(Spy())
    assert [name for _, name in sorted(seen)] == [None, None, None, "dtype", None]
