"""A trace's seconds and bytes on a GPU."""
