# Written by `make fit`.
multiplier: 2
