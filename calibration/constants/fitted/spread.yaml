# Written by `make fit`. A remark marks each constant that deserves less trust.
multiplier: 2.07
