"""Which calls the server takes, and when there is memory for them."""

import asyncio
from typing import NamedTuple

from gradwire_graph.plans import Plan
from gradwire_proto.errors import TooLargeError
from gradwire_proto.v1 import service_pb2
from gradwire_server.admission.budget import Budget
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.config import Config
from gradwire_server.engine.compiled import Compiled, workspace_bytes

# Small requests have memory of their own, so that they never wait for a large or a long one to finish.
_SMALL_BUDGET_BYTES = 256 << 20
_MAX_SMALL_WORK = 1 << 30  # some tens of milliseconds
_STREAM_BYTES = 8 << 20  # gRPC's buffers
_STOPPING = "the server is stopping; retry on another replica"


class Grant(NamedTuple):
    """Memory that has been taken from a budget."""

    budget: Budget
    client: str
    nbytes: int

    def give_back(self) -> None:
        self.budget.give(self.client, self.nbytes)


class Admission:
    """For use on the event loop only."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.max_call_bytes = min(config.max_call_bytes, config.max_queued_bytes)
        self.stopping = asyncio.Event()
        self.large, self.small = (
            Budget(capacity, capacity // 2, config.max_waiting)
            for capacity in (config.max_queued_bytes, min(config.max_queued_bytes, _SMALL_BUDGET_BYTES))
        )
        self.replies = Budget(8 * config.max_message_bytes, 4 * config.max_message_bytes, config.max_waiting)

    def limits(self) -> service_pb2.Limits:
        config = self._config
        return service_pb2.Limits(
            max_rank=config.max_rank,
            max_message_bytes=config.max_message_bytes,
            max_call_bytes=self.max_call_bytes,
            max_queued_bytes=config.max_queued_bytes,
            max_call_work=config.max_call_work,
            max_calls_per_message=config.max_calls_per_message,
            max_program_steps=config.max_program_steps,
            max_held_bytes=config.max_held_bytes,
        )

    async def take(self, client: str, nbytes: int, work: int, *, streamed: bool = False) -> Grant:
        """Waits for a request's memory."""
        self.require_serving()
        if streamed:
            nbytes = min(nbytes + _STREAM_BYTES, self.max_call_bytes)
        budget = self.small if not streamed and self._is_small(nbytes, work) else self.large
        grant = Grant(budget, client, min(nbytes, budget.capacity))
        await budget.take(client, grant.nbytes)
        return grant

    async def extend(self, grant: Grant, nbytes: int, work: int) -> Grant:
        """Waits for more memory for a request that has some. A stopping server still finishes such a request.

        One that has memory from the large budget never waits for the small, or each could wait for the other.
        """
        budget = grant.budget if self._is_small(nbytes, work) else self.large
        holding = grant.nbytes if budget is grant.budget else 0
        nbytes = min(nbytes, budget.capacity - holding)
        await budget.extend(grant.client, nbytes, holding)
        return Grant(budget, grant.client, nbytes)

    def _is_small(self, nbytes: int, work: int) -> bool:
        return nbytes <= self.small.capacity // 8 and work <= _MAX_SMALL_WORK

    def require_serving(self) -> None:
        if self.stopping.is_set():
            raise RefusalError(Cause.STOPPING, _STOPPING)

    def stop(self) -> None:
        """Admit nothing more."""
        self.stopping.set()
        for budget in self.large, self.small, self.replies:
            budget.refuse_waiting(Cause.STOPPING, _STOPPING)

    @property
    def queued_bytes(self) -> int:
        return self.large.used + self.small.used

    @property
    def busy(self) -> bool:
        return bool(self.queued_bytes or self.replies.used)

    def check(self, plan: Plan, compiled: Compiled | None, extra_bytes: int = 0) -> int:
        """The memory that a call needs, if it is within every limit. Nothing has been allocated for it yet."""
        return self.check_limits(plan, workspace_bytes(plan, compiled) + extra_bytes)

    def check_limits(self, plan: Plan, workspace: int) -> int:
        """As `check`, for a call that takes so much memory beyond its inputs and results."""
        config = self._config
        if plan.rank > config.max_rank:
            raise TooLargeError(
                f"{plan.op}: with {_shapes(plan)}, a tensor has {plan.rank} dimensions; "
                f"the server's limit on rank is {config.max_rank} (--max-rank)"
            )
        if (needed := plan.input_bytes + plan.result_bytes + workspace) > self.max_call_bytes:
            raise self.past_memory_limit(
                f"{plan.op}: with {_shapes(plan)}, the inputs, result and workspace take at least {needed:,} bytes"
            )
        if plan.work > config.max_call_work:
            raise TooLargeError(
                f"{plan.op}: with {_shapes(plan)}, the work is about {plan.work:.3g} operations; "
                f"the server's limit is {config.max_call_work:.3g} (--max-call-work)"
            )
        return needed

    def past_memory_limit(self, what: str) -> TooLargeError:
        flag = "--max-call-bytes" if self.max_call_bytes == self._config.max_call_bytes else "--max-queued-bytes"
        return TooLargeError(f"{what}; the server's limit is {self.max_call_bytes:,} ({flag})")


def _shapes(plan: Plan) -> str:
    shapes = [f"{name} {spec.shape}" for name, spec in plan.specs.items()]
    return ", ".join(shapes[:5] + ["and more"] * (len(shapes) > 5)) or "no inputs"
