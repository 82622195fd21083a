"""What the server reports as it works. This base keeps nothing; `prometheus.py` does."""

from collections.abc import Sequence

from gradwire_proto.errors import GradwireError
from gradwire_server.admission.refusal import Cause
from gradwire_server.engine.job import Job


class Metrics:
    def finished(self, jobs: Sequence[Job]) -> None:
        """Calls that were admitted have ended, in any way."""

    def rejected(self, op: str | None, error: GradwireError) -> None:
        """A call has failed before it reached the engine."""

    def refused(self, cause: Cause) -> None:
        """A whole RPC has failed."""

    def launched(self, op: str, calls: int) -> None:
        """From any thread."""
