"""Makes calibrations: by probing, importing or fitting."""
