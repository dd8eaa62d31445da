"""Cast weights beside torch's fused AdamW, on a Llama with fp32 weights under bf16 autocast.

memory  Bytes for each parameter, with the copies that autocast keeps for the backward pass.
speed   A whole training step. The contenders take turns, and the time is the process's CPU time.
loss    A paired study on a smaller Llama, with a control. It takes about five minutes.
"""

import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import torch
from harness.checkout import tiny_gpt
from harness.report import describe_machine, parse_rows, table_row
from harness.training import Run, Setting, Task
from paired_study import ADAMW, SEEDS, STEPS, STUDENT_T, interval, up_and_down
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import leanstep

LEAN = {"moments": "int8", "master_bits": 24}
LARGE = {"vocab_size": 2000, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6}
SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
STUDY_RATE = 0.004
WARM_UP_ROUNDS = 2
SPEED_TARGETS = {128: (0.8, 40), 2048: (1.0, 10)}
"""For each number of tokens, the target and the number of rounds."""


class Llama(nn.Module):
    """Maps windows of tokens to the loss of predicting each next one, under autocast."""

    def __init__(self, seed: int = 0, sizes: dict[str, int] = SMALL) -> None:
        super().__init__()
        torch.manual_seed(seed)
        heads = sizes["hidden_size"] // 64
        self.llama = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=heads))

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.llama(windows[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def cast(model: nn.Module) -> torch.optim.Optimizer:
    optimizer = leanstep.AdamW(model.parameters(), lr=1e-4, **LEAN)
    leanstep.cast_weights(model, optimizer)
    return optimizer


CONTENDERS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "torch fused": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
    "`int8` on fp32 weights": lambda model: leanstep.AdamW(model.parameters(), lr=1e-4, **LEAN),
    "`int8`/24, cast": cast,
}


def windows(tokens: int) -> Tensor:
    return torch.randint(LARGE["vocab_size"], (1, tokens + 1))


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def kept_for_backward(model: nn.Module, tokens: int) -> int:
    """The bytes that a forward pass leaves for the backward pass, beside the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(windows(tokens))
    loss.backward()
    for param in model.parameters():
        sizes.pop(param.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def memory() -> None:
    for name, make in CONTENDERS.items():
        model = Llama(sizes=LARGE)
        optimizer = make(model)
        take_step(model, optimizer, windows(16))
        # What does not grow with the tokens is the copies.
        total = 2 * kept_for_backward(model, 16) - kept_for_backward(model, 32)
        table = model.llama.get_input_embeddings().weight
        params = [param for param in model.parameters() if param is not table]
        for param in params:
            tensors = (param, param.grad, *optimizer.state[param].values())
            total += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        per_parameter = total / sum(param.numel() for param in params)
        label = f"Bytes per parameter apart from the table: {name}"
        table_row(label, per_parameter, 7.5 if make is cast else None)


@functools.cache
def contender(name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = Llama(sizes=LARGE)
    return model, CONTENDERS[name](model)


def timed_step(name: str, tokens: int) -> float:
    model, optimizer = contender(name)
    start = time.process_time()
    take_step(model, optimizer, windows(tokens))
    return time.process_time() - start


def speed() -> None:
    """Each contender has a process of its own, as it has in training.

    In a shared one, memory that torch's step frees is never returned to the system, since the
    others' lies behind it. That spares it the page faults that its fp32 gradients cause.
    """
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    baseline, *others = CONTENDERS
    for tokens, (target, rounds) in SPEED_TARGETS.items():
        with ExitStack() as stack:
            processes = {
                name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
                for name in CONTENDERS
            }
            seconds = [
                {
                    name: processes[name].submit(timed_step, name, tokens).result()
                    for name in processes
                }
                for _ in range(WARM_UP_ROUNDS + rounds)
            ][WARM_UP_ROUNDS:]
        for name in others:
            ratio = statistics.median(turn[name] / turn[baseline] for turn in seconds)
            has_target = has_bf16 and CONTENDERS[name] is cast
            label = f"A step on {tokens:,} tokens, over torch's: {name}"
            table_row(label, ratio, target if has_target else None)


def final_loss(corpus: tiny_gpt.Corpus, seed: int, rate: float, is_cast: bool = False) -> float:
    options = ADAMW | {"lr": rate} | ({} if is_cast else {"fused": True})
    task = Task("Llama", Llama, tiny_gpt.BATCH_SIZE, "AdamW", options, True, 1.0, up_and_down)
    run = Run(task, Setting("leanstep", **LEAN) if is_cast else Setting("torch"), corpus, seed)
    if is_cast:
        leanstep.cast_weights(run.model, run.optimizer)
    return run.train(STEPS).loss


def loss() -> None:
    torch.set_num_threads(1)  # sums, and so the results, depend on the number of threads
    corpus = tiny_gpt.Corpus(tiny_gpt.load_text(), validation_windows=10_000)
    control, ours = [], []
    for seed in SEEDS:
        baseline = final_loss(corpus, seed, STUDY_RATE)
        control.append(final_loss(corpus, seed, 1.02 * STUDY_RATE) / baseline - 1)
        ours.append(final_loss(corpus, seed, STUDY_RATE, is_cast=True) / baseline - 1)
        print(f"seed {seed}: {baseline:.4f}, control {control[-1]:+.2%}, cast {ours[-1]:+.2%}")
    print(f"Loss over torch's: the control {interval(control)}, cast {interval(ours)}")
    half_width = STUDENT_T * statistics.stdev(control) / len(control) ** 0.5
    distance = abs(statistics.fmean(ours) - statistics.fmean(control)) / half_width
    table_row("The loss's distance from the control's, over its interval", distance, 1.0)


def main() -> None:
    rows = {"memory": memory, "speed": speed, "loss": loss}
    arguments = parse_rows(__doc__, rows)
    print(describe_machine(), flush=True)
    for name in arguments.rows:
        rows[name]()


if __name__ == "__main__":
    main()
