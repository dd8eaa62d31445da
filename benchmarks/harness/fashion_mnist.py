"""Fashion-MNIST and a small CNN, shaped so that `tiny_gpt.train` can train it.

An example is a row of 785 bytes: the pixels, then the label.
"""

import gzip
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
SIDE, CLASSES = 28, 10
PIXEL_MEAN, PIXEL_STD = 72.9, 90.0


def read_idx(path: Path) -> Tensor:
    """An IDX file of unsigned bytes, one row per item."""
    data = bytearray(gzip.decompress(path.read_bytes()))
    if data[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes")
    items, header = int.from_bytes(data[4:8], "big"), 4 + 4 * data[3]
    return torch.frombuffer(data, dtype=torch.uint8, offset=header).view(items, -1)


class FashionMNIST:
    """60,000 images to train on, and the 10,000 test images to validate."""

    def __init__(self, directory: Path = DEBIAN_DIRECTORY) -> None:
        def examples(split: str) -> Tensor:
            names = (f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz")
            return torch.cat([read_idx(directory / name) for name in names], dim=1)

        self.training, self.validation = examples("train"), examples("t10k")

    def batches(self, seed: int, size: int) -> Iterator[Tensor]:
        """Endless batches, shuffled anew for each epoch."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            for chosen in torch.randperm(len(self.training), generator=generator).split(size):
                yield self.training[chosen]


class SmallCNN(nn.Module):
    """Maps examples to their mean loss. Like the GPT, it computes in fp32 whatever it stores."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 4, stride=2, padding=1)
            for inputs, outputs in [(1, 8), (8, 32)]
        )
        self.hidden = nn.Linear(32 * (SIDE // 4) ** 2, 32)
        self.head = nn.Linear(32, CLASSES)

        # Values are ones that bf16 holds exactly, so that a bf16 run starts where fp32 does.
        generator = torch.Generator().manual_seed(seed)
        for layer in (*self.convolutions, self.hidden, self.head):
            std = 1 / math.sqrt(layer.weight[0].numel())
            for weight in (layer.weight.detach(), layer.bias.detach()):
                weight.copy_(weight.normal_(std=std, generator=generator).bfloat16())

    def logits(self, examples: Tensor) -> Tensor:
        x = (examples[:, :-1].reshape(-1, 1, SIDE, SIDE) - PIXEL_MEAN) / PIXEL_STD
        for layer in self.convolutions:
            x = F.conv2d(x, layer.weight.float(), layer.bias.float(), layer.stride, layer.padding)
            x = x.relu()
        x = F.linear(x.flatten(1), self.hidden.weight.float(), self.hidden.bias.float()).relu()
        return F.linear(x, self.head.weight.float(), self.head.bias.float())

    def forward(self, examples: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(examples), examples[:, -1].long())

    @torch.no_grad()
    def accuracy(self, examples: Tensor) -> float:
        guesses = torch.cat([self.logits(batch).argmax(1) for batch in examples.split(100)])
        return (guesses == examples[:, -1]).float().mean().item()
