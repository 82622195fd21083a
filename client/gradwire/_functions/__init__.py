"""From a function and its arguments to a request, and from the reply to the function's result."""
