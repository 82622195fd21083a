"""What a program means: its ops, their derivatives and their values. Client and server both import it.

It needs only NumPy, and all of it is internal to gradwire.
"""
