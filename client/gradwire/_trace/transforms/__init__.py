"""The transforms that a traced function may use. Each traces its function once, and records it as one step."""
