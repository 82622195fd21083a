"""Whose turn it is, and that nothing is lost however the waiting ends."""

import asyncio
import contextlib
import random

from gradwire_server.admission.budget import Budget
from gradwire_server.admission.refusal import Cause, RefusalError


def test_turns_go_to_the_client_that_holds_least_and_a_large_request_is_not_passed():
    async def main():
        budget, order = Budget(10, 10, 9), []

        async def take(client, amount):
            await budget.take(client, amount)
            order.append((client, amount))

        await budget.take("a", 6)
        tasks = [asyncio.create_task(take(*each)) for each in [("a", 5), ("b", 8), ("c", 1), ("b", 1)]]
        await asyncio.sleep(0.01)
        assert order == []
        budget.give("a", 6)
        await asyncio.sleep(0.01)
        assert order == [("a", 5)]
        budget.give("a", 5)
        await asyncio.gather(*tasks)
        assert order[1:] == [("b", 8), ("c", 1), ("b", 1)]

    asyncio.run(main())


def test_random_use_never_overdraws_and_gives_everything_back():
    rng, budget, outcomes = random.Random(0), Budget(100, 50, 5), set()

    async def use(client, amount):
        try:
            await budget.take(client, amount)
        except RefusalError as error:
            outcomes.add(error.cause)
            return
        try:
            outcomes.add("granted" if budget.used <= 100 else "overdrawn")
            for _ in range(rng.randrange(5)):
                await asyncio.sleep(0)
        finally:
            budget.give(client, amount)

    async def main():
        tasks = []
        for step in range(5000):
            tasks.append(asyncio.create_task(use(rng.choice("abc"), rng.randint(1, 100))))
            if rng.random() < 0.3:
                rng.choice(tasks[-10:]).cancel()
            if step % 500 == 0:
                budget.refuse_waiting(Cause.STOPPING, "")
            await asyncio.sleep(0)
        for task in tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert outcomes == {"granted", Cause.OVERLOADED, Cause.STOPPING}
    assert (budget.used, budget.waiting, budget._held, budget._queues) == (0, 0, {}, {})
