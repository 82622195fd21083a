"""What happens when one of NumPy's or SciPy's functions is called on a stand-in."""
