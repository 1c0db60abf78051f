"""The search for per-layer settings."""
