"""The built-in `unet`: the U-Net of Ronneberger et al. (2015) as it is usually trained, with padding and batch norm."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

_WIDTHS = (64, 128, 256, 512, 1024)


def _convolutions(inputs: int, width: int) -> nn.Sequential:
    layers = [
        (nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        for channels in (inputs, width)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        rising = list(pairwise(reversed(_WIDTHS)))
        self.down = nn.ModuleList(_convolutions(*widths) for widths in pairwise((3, *_WIDTHS)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(*widths, 2, stride=2) for widths in rising)
        self.up = nn.ModuleList(_convolutions(*widths) for widths in rising)
        self.head = nn.Conv2d(_WIDTHS[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for down in self.down:
            skips.append(down(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        scores: torch.Tensor = self.head(x)
        return scores
