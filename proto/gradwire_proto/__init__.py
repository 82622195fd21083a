"""The contract between client and server: schema, tensor codec, framing and errors.

The schema and its stubs in `v1` are public. The other modules are internal to gradwire.
"""

__version__ = "0.2.0"
