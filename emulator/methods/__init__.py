"""What-if transformations of a workload."""
