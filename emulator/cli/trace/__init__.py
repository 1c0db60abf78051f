"""The `trace` commands."""
