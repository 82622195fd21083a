"""Which replica gets a call that has held arrays."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from gradwire._held.array import Held

# A replica is far busier than another if it has so many more messages in progress than twice the other's.
_SPARE_LOAD = 4


class Holder(Protocol):
    """What placement reads of a replica."""

    address: str
    has: set[bytes]
    claims: dict[bytes, int]
    room: float
    load: float


_Replica = TypeVar("_Replica", bound=Holder)


def choose(up: Sequence[_Replica], arrays: Collection[Held], turn: int) -> _Replica:
    """One that has the largest of the arrays, unless all of those are far busier than some other."""
    largest = max(arrays, key=lambda held: held._nbytes)
    holders = [replica for replica in up if largest._key in replica.has] or [_home(up, largest._key, arrays)]
    idlest = min(up, key=lambda replica: replica.load)
    willing = [replica for replica in holders if replica.load <= _SPARE_LOAD + 2 * idlest.load]
    return willing[turn % len(willing)] if willing else idlest


def _home(up: Sequence[_Replica], key: bytes, arrays: Collection[Held]) -> _Replica:
    """Every process ranks the replicas alike for one key, and differently for each. So they share and spread."""

    def rank(replica: _Replica) -> tuple[bool, bool, bytes]:
        nbytes = sum((replica.claims | {held._key: held._nbytes for held in arrays}).values())
        return key not in replica.claims, nbytes > replica.room, hashlib.sha256(key + replica.address.encode()).digest()

    return min(up, key=rank)
