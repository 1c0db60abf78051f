"""Figures. All but `pictures` load matplotlib."""
