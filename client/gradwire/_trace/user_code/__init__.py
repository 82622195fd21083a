"""What tracing learns from the user's running code: its line, its errstate, and the tests that it makes of types."""
