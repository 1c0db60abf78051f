"""Writes operators and their backward without torch, for whole models and for additions to a trace."""
