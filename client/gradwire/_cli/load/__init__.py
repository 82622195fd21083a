"""`gradwire load`, the load tester."""
