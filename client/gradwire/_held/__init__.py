"""Arrays and results that servers keep between calls: what the client knows of them, and where they should be."""
