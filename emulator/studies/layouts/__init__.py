"""The search for the fastest way to run a job on one machine, without changing what it learns."""
