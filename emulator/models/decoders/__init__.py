"""Decoder-only language models, as traces, from their shape alone."""
