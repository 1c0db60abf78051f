"""From a scenario to a prediction, and everything that searches over predictions."""
