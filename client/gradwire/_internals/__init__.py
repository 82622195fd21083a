"""All that the client takes from other libraries' private API, with a module for each library.

`tests/test_internals.py` tries each at the lowest and the newest version that gradwire declares.
"""
