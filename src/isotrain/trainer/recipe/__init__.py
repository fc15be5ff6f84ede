"""Runs described by a file: what it may name, how it is read, and how it is trained."""
