"""Shows how often the servers of this process run a program."""

import contextlib
from unittest import mock

from gradwire_server.engine.engine import Engine


@contextlib.contextmanager
def recorded_runs():
    """A list that gets the guards of each run."""
    guards, submit = [], Engine.submit

    def recording(self, jobs, **options):
        guards.extend(job.plan.source.guards.name for job in jobs)
        return submit(self, jobs, **options)

    with mock.patch.object(Engine, "submit", recording):
        yield guards
