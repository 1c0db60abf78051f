"""For maintainers, outside the wheel: fitting constants and presets, and building traces."""
