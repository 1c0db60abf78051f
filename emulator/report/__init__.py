"""Text, plots, timelines and pages."""
