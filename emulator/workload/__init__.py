"""What a training step does on one device: traces, and their cost under other conditions."""
