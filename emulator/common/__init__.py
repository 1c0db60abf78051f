"""Errors, units and file handling that every other package shares."""
