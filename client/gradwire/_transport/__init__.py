"""How calls reach a server: connections, routes, retries, streams and held arrays."""

from gradwire._transport.transport import PerProcess

__all__ = ["PerProcess"]  # clients that were pickled by earlier releases look for it here
