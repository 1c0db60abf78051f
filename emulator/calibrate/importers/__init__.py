"""Reads other tools' output."""
