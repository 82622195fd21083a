"""What the PyTorch, JAX and Paddle adapters share. It knows NumPy arrays, and no framework."""
