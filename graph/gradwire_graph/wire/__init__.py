"""Calls and programs, to and from their messages."""
