"""Splits any trace among ranks: its layers by a plan, and its blocks into the stages of a pipeline."""
