"""Queues a program's launches without Python.

When a program is loaded, its run is recorded once as a script (`script.py`), in which placeholders stand for the
addresses (`recording.py`). The script is packed into a table (`table.py`) that native code walks (`walker.py`).
Python can also follow the script, one launch at a time (`one_by_one.py`).
"""
