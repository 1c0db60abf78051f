"""Many answers: sweeps, advice, plans, searches and validation."""
