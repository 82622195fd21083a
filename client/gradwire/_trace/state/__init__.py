"""Python's state around a traced function: what the function can reach, and whether that has changed."""
