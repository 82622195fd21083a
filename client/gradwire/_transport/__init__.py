"""How calls reach a server: connections, routes, retries and streams."""
