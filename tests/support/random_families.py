"""Families of random programs that the compiler unrolls: stages of rows, sums over pairs, and small loops."""

import copy

from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import apply
from gradwire_graph.ops.indexing import Gather, Scatter
from gradwire_graph.ops.shape_ops import Concatenate
from gradwire_proto.dtypes import INT32
from gradwire_proto.spec import Spec
from tests.support.random_programs import Builder, require


class Rows(Builder):
    """Most steps keep a long first axis. Its length ends inside a block's step, and the others inside a team's."""

    widths = (2, 3, 5, 8, 13, 16, 20, 37, 50)

    def first_shape(self):
        self.rows = self.random.choice([97, 300, 531])
        self.lengths = self.random.sample(self.widths, 3)
        return self.rows, *self.random.choice([self.lengths[:1], sorted(self.lengths)[:2], (3, 3)])

    def steps(self):
        return [*super().steps(), self.product, self.within_rows, self.within_rows, self.columns, self.lookup]

    def within_rows(self, x):
        """A reduction that later steps of the same row use."""
        require(len(x.shape) > 1 and x.spec.size)
        axis = self.random.randrange(1, len(x.shape))
        if x.is_complex or self.random.random() < 0.5:
            return x - x.reduce("mean", axis, keepdims=True)
        return apply("exp", x - x.reduce("logsumexp", axis, keepdims=True))

    def columns(self, x):
        require(len(x.shape) > 1 and x.shape[-1] > 1)
        parts = [self.unary(x.part(-1, at, at + 1)) for at in (1, 0, x.shape[-1] - 1)]
        return Concatenate(len(x.shape) - 1)(*parts)

    def lookup(self, x):
        require(x.shape and x.spec.size)
        self.arrays.append(self.numbers.integers(0, 7, x.shape[0]).astype(INT32))
        picks = self.graph.input(Spec(x.shape[:1], INT32))
        if len(x.shape) > 1 and self.random.random() < 0.4:  # within each row; some indices are outside it
            return Gather(batch_dims=1)(self.unary(x), picks)
        if self.random.random() < 0.3:
            return Scatter(7)(x, picks) * x.shape[0] ** -0.5
        return x * apply("tanh", Gather()(self.input((7, *x.shape[1:])), picks).real)


class Pairs(Rows):
    """It starts from all pairs of some points, with themselves or with others."""

    widths = (2, 3, 4, 7)

    def first_shape(self):
        self.rows, self.lengths = self.random.choice([41, 67]), self.random.sample(self.widths, 2)
        return self.rows, self.lengths[0]

    def step(self):
        if len(self.nodes) == 1:
            self.nodes.append(self.pairs(self.nodes[0]))
            self.unread = self.nodes[1:]
        else:
            super().step()

    def steps(self):
        return [self.unary, self.binary, self.reduce, self.within_rows, self.symmetric, self.product, self.move]

    def pairs(self, x):
        others = self.random.choice([x, x, self.input((self.random.choice([self.rows, 131, 290]), x.shape[1]))])
        if self.random.random() < 0.4:
            return x @ others.mT * x.shape[1] ** -0.5
        apart = x.reshape((self.rows, 1, x.shape[1])) - others
        return (apart * apart.conj()).reduce("mean", 2)

    def symmetric(self, x):
        require(len(x.shape) == 2 and x.shape[0] == x.shape[1])
        return x * 0.5 + self.unary(x.mT)


class Loops(Rows):
    """Each has a scan of a few random steps, over one state or over a batch of them."""

    def first_shape(self):
        self.lengths = self.random.sample([1, 2, 3, 4], 2)
        return *self.random.choice([(), (), (5,), (19,), (45,)]), *self.lengths[: self.random.randint(1, 2)]

    def step(self):
        if len(self.nodes) == 1:
            self.unread = self.scan(self.nodes[0])
            self.nodes += self.unread
        elif self.random.random() < 0.2:
            super().step()

    def steps(self):
        return [self.unary, self.binary, self.within_rows, self.columns, self.product, self.move, self.matrices]

    def scan(self, first):
        turns = self.random.choice([2, 7, 23])
        loop, body = Loop(self.graph, turns, reverse=self.random.random() < 0.3), copy.copy(self)

        def enter(shape):
            if self.random.random() < 0.5:
                return loop.row_of(self.input((turns, *shape)))
            return loop.share(self.input(shape))

        state, count = loop.carry(first), loop.carry(self.graph.constant(0, INT32))
        body.graph, body.input, body.nodes = loop.graph, enter, [state]
        body.nodes.append(state * 0.5 + enter(state.shape) / (count + 1).astype(state.dtype))
        for _ in range(self.random.randint(1, 5)):
            Builder.step(body)
        last = [node for node in body.nodes if node.shape == state.shape][-1]
        # It shrinks, so that rounding does not grow from turn to turn.
        following = last / ((last * last.conj()).real + 4) + 0.1
        return list(loop.finish([following, count + 1], body.nodes[-1:]))[::2]
