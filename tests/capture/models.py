"""Small models, and sums over a trace, that the capture and recording tests share."""

from torch import nn


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 6, 3, padding=1, bias=False), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(6, 5),
    )


class Text(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 40, dropout, batch_first=True)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)))


def flops(trace, phase=None):
    return sum(each.flops for each in trace.primitives if phase in (None, each.phase))


def saved_bytes(trace):
    """What forward touches and backward reads, without the weights."""
    forward = {i for p in trace.primitives if p.phase == "forward" for i in p.reads + p.writes}
    read = {i for p in trace.primitives if p.phase == "backward" for i in p.reads}
    return sum(t.bytes for i in forward & read if (t := trace.tensors[i]).role in ("activation", "input"))


def scaled(trace, batch, size):
    """FLOPs and activation bytes, when the batch and the input are this many times as large."""

    def growth(each):
        return batch ** each.scale[0] * size ** each.scale[1]

    return (
        sum(each.flops * growth(each) for each in trace.primitives),
        sum(each.bytes * growth(each) for each in trace.tensors if each.role == "activation"),
    )


def train(model, optimizer, batches, accumulation=1, keep=False, wait=True, after=lambda: None):
    for index, (inputs, labels) in enumerate(batches):
        if not index % accumulation:
            optimizer.zero_grad(set_to_none=not keep)
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        if not (index + 1) % accumulation:
            optimizer.step()
        if wait:
            loss.item()
        after()
