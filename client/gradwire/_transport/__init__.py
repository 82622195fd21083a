"""How calls reach a server: connections, routes, retries, streams and held arrays."""
