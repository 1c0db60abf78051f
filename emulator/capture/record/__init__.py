"""Records timed steps of a running training loop."""
