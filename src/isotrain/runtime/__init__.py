"""Processes, the groups that they form, and how they talk."""
