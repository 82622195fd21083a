"""What the server takes on: its limits, its budgets, and the tensors and programs that it keeps."""
