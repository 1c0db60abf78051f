"""Pages, and summaries for notebooks."""
