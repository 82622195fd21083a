"""The `gradwire.v1` schema and its generated stubs."""
