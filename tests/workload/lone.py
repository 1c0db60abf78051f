"""A trace of one primitive."""

from emulator.costs.table import Table
from emulator.trace.schema import FORMAT, VERSION, Primitive, Trace


def table_of_one(kind, name, flops, reads, writes, convolution=None):
    tensors = (*reads, *writes)
    ids = tuple(range(len(tensors)))
    operands = {"reads": ids[: len(reads)], "writes": ids[len(reads) :]}
    only = Primitive(0, name, kind, "forward", flops=flops, convolution=convolution, **operands)
    header = {"format": FORMAT, "version": VERSION, "name": "", "origin": "family", "family": "mlp"}
    return Table(Trace(**header, batch=1, tensors=tensors, primitives=(only,)))
