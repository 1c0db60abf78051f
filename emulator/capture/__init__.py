"""Makes traces: by capturing, recording or importing."""
