"""The trace format: its schema, its file, and ways to build and edit one."""
