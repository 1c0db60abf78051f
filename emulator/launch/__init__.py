"""Reads and writes the launch configurations of training tools, by one table of keys for each."""
