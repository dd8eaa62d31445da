"""The shapes and settings that the CPU and GPU benchmarks share."""

import torch

from leanstep._cli.timing import Shape

INT8 = {"dtype": torch.bfloat16, "moments": "int8", "master_bits": 24}
BF16 = {"dtype": torch.bfloat16, "moments": "bf16", "master_bits": 16}
INT4 = {"dtype": torch.bfloat16, "moments": "int4", "master_bits": 16}

SMALL: list[Shape] = [(256,), (8, 768)] * 500
LORA: list[Shape] = [(16, 4096), (4096, 16)] * 224


def llama(layers: int) -> list[Shape]:
    """A Llama-like decoder. With 14 layers it has 1.0B parameters."""
    layer = [(2048,), *[(2048, 2048)] * 4, (2048,), (8192, 2048), (8192, 2048), (2048, 8192)]
    return [(32000, 2048), *layer * layers]


def resnet50() -> list[Shape]:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs, 1, 1))  # the shortcut
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    norms = [shape[:1] for shape in convolutions] * 2
    return [*convolutions, *norms, (1000, 2048), (1000,)]


def demo() -> list[Shape]:
    """The GPT of examples/demo.py."""
    norm = [(128,), (128,)]
    layer = [*norm, (384, 128), (128, 128), *norm, (512, 128), (128, 512)]
    return [(256, 128), (64, 128), *layer * 2, *norm, (256, 128)]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.t().contiguous().t()
