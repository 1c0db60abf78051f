"""Models to change for real, and what is compared between a real change and a what-if."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario


class Block(nn.Module):
    def __init__(self, inner, outer, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inner, outer, 3, stride, 1, bias=False), nn.BatchNorm2d(outer)
        self.conv2, self.bn2 = nn.Conv2d(outer, outer, 3, 1, 1, bias=False), nn.BatchNorm2d(outer)
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.Conv2d(inner, outer, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(y + (self.down(x) if self.down else x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2))
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(self.blocks(self.stem(x)).mean((2, 3)))


def plain_cnn():
    """In the manner of VGG: biases, no normalisation, and 2x2 pooling."""
    layers = []
    for inner, outer in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inner, outer, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 32)
        layers = (nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(3))
        self.blocks = nn.Sequential(*layers)
        self.fc = nn.Linear(32, 100)

    def forward(self, tokens):
        return self.fc(self.blocks(self.embedding(tokens)))


class Blur(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        taps = torch.tensor([1.0, 2.0, 1.0])
        self.register_buffer("taps", (taps[:, None] * taps / 16).repeat(channels, 1, 1, 1))
        self.stride = stride

    def forward(self, x):
        return functional.conv2d(x, self.taps, stride=self.stride, padding=1, groups=x.shape[1])


def blurred(model, blur_first):
    channels = 3
    for name, layer in list(model.named_modules()):
        stride = getattr(layer, "stride", 1)
        if isinstance(layer, nn.MaxPool2d):
            layer.stride = 1
            model.set_submodule(name, nn.Sequential(layer, Blur(channels, stride)))
        elif isinstance(layer, nn.Conv2d):
            channels = layer.out_channels
            if stride[0] > 1 and layer.in_channels >= 16 and blur_first:
                model.set_submodule(name, nn.Sequential(Blur(layer.in_channels, 1), layer))
            elif stride[0] > 1 and layer.in_channels >= 16:
                layer.stride = (1, 1)
                model.set_submodule(name, nn.Sequential(layer, Blur(channels, stride)))
    return model


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False, preserve_rng_state=False)


def job_of(**fields):
    return resolve(make_scenario(fields)).job


def flops(trace):
    return sum(each.flops for each in trace.primitives)


def saved_bytes(trace):
    """What forward touches and backward reads, without the weights."""
    forward = {i for p in trace.primitives if p.phase == "forward" for i in p.reads + p.writes}
    read = {i for p in trace.primitives if p.phase == "backward" for i in p.reads}
    return sum(t.bytes for i in forward & read if (t := trace.tensors[i]).role in ("activation", "input"))
