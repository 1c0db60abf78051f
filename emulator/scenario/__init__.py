"""From fields, files and defaults to a job for the simulator."""
