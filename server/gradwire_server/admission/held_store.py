"""All that the server holds for its clients. Arrays and results share one limit."""

from gradwire_server.admission.held_arrays import HeldArrays
from gradwire_server.admission.held_results import HeldResults
from gradwire_server.admission.holdings import Caller, Holdings
from gradwire_server.admission.received import Received
from gradwire_server.config import Config


class HeldStore:
    """For use on the event loop only."""

    def __init__(self, config: Config) -> None:
        self.holdings = Holdings(config)
        self.arrays = HeldArrays(self.holdings)
        self.results = HeldResults(self.holdings)

    @property
    def nbytes(self) -> int:
        return self.holdings.cache.nbytes

    def find_inputs(self, call: Received, caller: Caller) -> None:
        """Raises NotHeldError if any is missing."""
        # Results are looked up first, so that a loop's old state is evicted before its data.
        if call.form.references or call.form.hold:
            call.held = self.results.find(call, caller)
        if call.keys:
            call.held = {**call.held, **self.arrays.find(call, caller)}
