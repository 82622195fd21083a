"""gRPC in and out: the RPCs, authentication, health and reflection."""
