"""What happens when Python needs the value of a stand-in, as `if x > 0` and `print(x)` do."""
