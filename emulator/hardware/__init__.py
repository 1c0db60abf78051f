"""GPUs, links, networks and the calibration format."""
