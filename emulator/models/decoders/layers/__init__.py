"""The layers that architectures share. Each writes the operators that its framework runs."""
