"""The search for the cheapest or fastest set-up."""
