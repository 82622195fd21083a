"""The gradwire server. Run it as `gradwire-server`, or from Python with `embedded()`.

Only the names in `__all__` are public.
"""

from gradwire_server._embedded import EmbeddedServer, embedded

__all__ = ["EmbeddedServer", "embedded"]
