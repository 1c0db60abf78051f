"""The one measured model that no library has: steps.csv names it as `zoo.py:lstm`."""

import torch
from torch import nn


class WordModel(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


def lstm() -> tuple[nn.Module, torch.Tensor]:
    return WordModel(32000, 1024, 2), torch.randint(32000, (2, 70))
