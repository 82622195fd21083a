"""All reading of Python's bytecode, which changes with each release of Python.

Each question here is one that Python answers in no other way: the code never calls a stand-in, or its call looks the
same as another that must be treated differently.
"""
