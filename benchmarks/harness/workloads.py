"""The shapes and settings that the CPU and GPU benchmarks share."""

import math
from typing import NamedTuple

import torch

from leanstep._cli.timing import Shape

INT8 = {"dtype": torch.bfloat16, "moments": "int8", "master_bits": 24}
BF16 = {"dtype": torch.bfloat16, "moments": "bf16", "master_bits": 16}
INT4 = {"dtype": torch.bfloat16, "moments": "int4", "master_bits": 16}
FACTORS = INT8 | {"moments": ("int4", "factored")}
ADAFACTOR = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}

SMALL: list[Shape] = [(256,), (8, 768)] * 500
LORA: list[Shape] = [(16, 4096), (4096, 16)] * 224


def llama(layers: int) -> list[Shape]:
    """A Llama-like decoder. With 14 layers it has 1.0B parameters."""
    layer = [(2048,), *[(2048, 2048)] * 4, (2048,), (8192, 2048), (8192, 2048), (2048, 8192)]
    return [(32000, 2048), *layer * layers]


def layers_that_fit(device: torch.device, bytes_per_parameter: int, most: int) -> int:
    """How many layers of `llama` the GPU has room for."""
    embedding, *layer = map(math.prod, llama(layers=1))
    room = torch.cuda.mem_get_info(device)[0] // bytes_per_parameter - embedding
    return min(most, max(0, room // sum(layer)))


def resnet50() -> list[Shape]:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs, 1, 1))  # the shortcut
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    norms = [shape[:1] for shape in convolutions] * 2
    return [*convolutions, *norms, (1000, 2048), (1000,)]


def lora(rank: int, layers: int) -> list[Shape]:
    """Adapters of so many linear layers, whose sides are 1,280 or 2,048."""
    return [(rank, 2048), (1280, rank), (rank, 1280), (2048, rank)] * (layers // 2)


def unet() -> list[Shape]:
    """The convolutions of a diffusion model's residual blocks, with 30M parameters."""
    blocks = [(320, 320), (320, 320), (640, 320), (640, 640), (640, 640), (320, 640)]
    shapes: list[Shape] = [(320, 4, 3, 3), (4, 320, 3, 3)]
    for outputs, inputs in blocks:
        shapes += [(outputs, inputs, 3, 3), (outputs, outputs, 3, 3), (outputs, inputs, 1, 1)]
        shapes += [(outputs, outputs, 1, 1), (outputs,), (outputs,)]
    return shapes


def mobilenet() -> list[Shape]:
    """MobileNetV2 without its classifier."""
    convolutions: list[Shape] = [(32, 3, 3, 3)]
    inputs = 32
    for width in (16, 24, 24, 32, 32, 32, 64, 64, 64, 64, 96, 96, 96, 160, 160, 160, 320):
        inner = 6 * inputs
        convolutions += [(inner, inputs, 1, 1), (inner, 1, 3, 3), (width, inner, 1, 1)]
        inputs = width
    return [*convolutions, *[shape[:1] for shape in convolutions] * 2]


def demo() -> list[Shape]:
    """The GPT of examples/demo.py."""
    norm = [(128,), (128,)]
    layer = [*norm, (384, 128), (128, 128), *norm, (512, 128), (128, 512)]
    return [(256, 128), (64, 128), *layer * 2, *norm, (256, 128)]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.t().contiguous().t()


class Llama3(NamedTuple):
    """The sides of Llama-3-8B's matrices."""

    words: int = 128256
    width: int = 4096
    inner: int = 14336
    keys: int = 1024
    layers: int = 32

    def shrunk(self, factor: int) -> "Llama3":
        """A scale model, with as many layers but shorter sides."""
        return Llama3(*(side // factor for side in self[:-1]), self.layers)

    def layer(self) -> list[Shape]:
        """In the order in which the forward pass uses the weights."""
        norm, square, keys = (self.width,), (self.width, self.width), (self.keys, self.width)
        up, down = (self.inner, self.width), (self.width, self.inner)
        return [norm, square, keys, keys, square, norm, up, up, down]

    def shapes(self) -> list[Shape]:
        table = (self.words, self.width)
        return [table, *self.layer() * self.layers, (self.width,), table]
