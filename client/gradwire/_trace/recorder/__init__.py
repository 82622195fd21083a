"""The record of one run of a function: its graph and scopes, its checks, and the values of its nodes."""
