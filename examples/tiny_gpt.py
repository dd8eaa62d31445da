"""A byte-level GPT small enough for one CPU core, with its data and training loop.

The demo, the other examples and the benchmarks all train this model:

    corpus = Corpus(load_text())
    model = TinyGPT(seed=0).to(torch.bfloat16)
    optimizer = leanstep.AdamW(model.parameters(), lr=LEARNING_RATE, moments="int8")
    history = train(model, optimizer, corpus, steps=1000)
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from corpus import TextError, load_text
from torch import Tensor, nn
from torch.nn import functional as F

__all__ = [
    "BATCH_SIZE",
    "CONTEXT",
    "LEARNING_RATE",
    "Corpus",
    "History",
    "TextError",
    "TinyGPT",
    "load_text",
    "train",
    "validation_loss",
    "warmup_cosine",
]

VOCABULARY = 256  # one token per byte of UTF-8
CONTEXT = 64
BATCH_SIZE = 12  # divides among 2, 3 or 4 ranks
LEARNING_RATE = 3e-3
MINIMUM_BYTES = 2000
VALIDATION_WINDOWS = 256


class Corpus:
    """A text as tokens: nine tenths to train on, and the last tenth to validate."""

    def __init__(self, text: str, validation_windows: int = VALIDATION_WINDOWS) -> None:
        data = bytearray(text.encode())
        if len(data) < MINIMUM_BYTES:
            raise TextError(
                f"the text is too short to train on: {len(data):,} bytes, "
                f"and at least {MINIMUM_BYTES:,} are needed"
            )
        tokens = torch.frombuffer(data, dtype=torch.uint8)
        cut = len(tokens) * 9 // 10
        # A window holds one token more than the context, for the last position to predict.
        self.training = tokens[:cut].unfold(0, CONTEXT + 1, 1)
        windows = tokens[cut:].unfold(0, CONTEXT + 1, CONTEXT)
        count = min(len(windows), validation_windows)
        self.validation = windows[torch.arange(count) * len(windows) // count].long()

    def batches(
        self, seed: int = 0, size: int = BATCH_SIZE, rank: int = 0, ranks: int = 1
    ) -> Iterator[Tensor]:
        """Endless random batches. The ranks' shares add up to the batch of a single process."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            starts = torch.randint(len(self.training), (size,), generator=generator)
            yield self.training[starts[rank::ranks]].long()


# The layers cast their weights up: most CPUs multiply 16-bit matrices slowly, and with fp32
# arithmetic everywhere, two runs differ only in what is stored between steps.
class Embedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight.float())


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.float())


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.float(), self.bias.float())


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = LayerNorm(width)
        self.query_key_value = Linear(width, 3 * width)
        self.projection = Linear(width, width)
        self.feed_forward = nn.Sequential(
            LayerNorm(width), Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class TinyGPT(nn.Module):
    """Maps a batch of token windows to the mean loss of predicting each next token."""

    def __init__(self, layers: int = 2, width: int = 128, heads: int = 4, seed: int = 0) -> None:
        super().__init__()
        self.tokens = Embedding(VOCABULARY, width)
        self.positions = Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = LayerNorm(width)
        self.head = Linear(width, VOCABULARY)

        # GPT-2's 0.02 is too small at this width: training stalls, and when it recovers is chance.
        # Values are ones that bf16 holds exactly, so that a bf16 run starts where fp32 does.
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, Embedding | Linear):
                std = 0.2 if isinstance(module, Embedding) else 0.05
                weight = module.weight.detach()
                weight.copy_(weight.normal_(std=std, generator=generator).bfloat16())

    def forward(self, windows: Tensor) -> Tensor:
        inputs, targets = windows[:, :-1], windows[:, 1:]
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        x = self.blocks(self.tokens(inputs) + self.positions(positions))
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


@dataclass
class History:
    """What a run measured. The lists have one entry per step."""

    training_loss: list[float] = field(default_factory=list)
    optimizer_seconds: list[float] = field(default_factory=list)
    validation_loss: dict[int, float] = field(default_factory=dict)

    @property
    def final_loss(self) -> float:
        """The latest validation loss."""
        return self.validation_loss[max(self.validation_loss)]


@torch.no_grad()
def validation_loss(model: nn.Module, corpus: Corpus) -> float:
    """Mean loss, in nats per byte, on text that the model is not trained on."""
    windows = corpus.validation.to(next(model.parameters()).device)
    total = sum(model(batch).item() * len(batch) for batch in windows.split(2 * BATCH_SIZE))
    return total / len(windows)


def warmup_cosine(step: int, steps: int) -> float:
    """Multiplier of the learning rate: up over the first 5%, then down to a tenth."""
    warmup = min(1.0, (step + 1) / (0.05 * steps))
    return warmup * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    corpus: Corpus,
    steps: int,
    *,
    batches: Iterator[Tensor] | None = None,
    validations: int = 10,
    multiplier: Callable[[int, int], float] = warmup_cosine,
    report: Callable[[int, History], object] | None = None,
) -> History:
    """Train under a schedule, validating at even intervals and after the last step.

    `batches` defaults to `corpus.batches()`. `report(step, history)` follows each validation.
    """
    batches = corpus.batches() if batches is None else batches
    device = next(model.parameters()).device
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: multiplier(step, steps))
    validation_steps = {math.ceil(steps * n / validations) for n in range(1, validations + 1)}
    history = History()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(next(batches).to(device))
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        history.optimizer_seconds.append(time.perf_counter() - start)
        schedule.step()
        history.training_loss.append(loss.item())
        if step in validation_steps:
            history.validation_loss[step] = validation_loss(model, corpus)
            if report is not None:
                report(step, history)
    return history
