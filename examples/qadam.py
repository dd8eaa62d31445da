"""Train the small GPT on several ranks with QAdam.

torchrun --nproc-per-node 2 examples/qadam.py --bits 1
"""

import argparse
import os

import torch.distributed as dist
from tiny_gpt import BATCH_SIZE, LEARNING_RATE, Corpus, History, TinyGPT, load_text, train
from torch.nn.parallel import DistributedDataParallel

import leanstep


def run(bits: int, steps: int) -> History:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    warmup_steps = max(1, round(0.15 * steps))

    model = DistributedDataParallel(TinyGPT())
    optimizer = leanstep.QAdam(
        model.parameters(), LEARNING_RATE, weight_decay=0.1, warmup_steps=warmup_steps, bits=bits
    )
    optimizer.attach(model)

    def report(step: int, history: History) -> None:
        if rank == 0:
            phase = "warm-up" if step <= warmup_steps else f"{bits}-bit"
            print(
                f"step {step:>5}  {phase:<8} validation loss {history.final_loss:.4f}", flush=True
            )

    corpus = Corpus(load_text())
    size = ranks * -(-BATCH_SIZE // ranks)  # equal shares
    batches = corpus.batches(size=size, rank=rank, ranks=ranks)
    return train(model, optimizer, corpus, steps, batches=batches, validations=5, report=report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=(8, 1), default=8, help="default: 8")
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if "RANK" not in os.environ:
        parser.error("start this with: torchrun --nproc-per-node 2 examples/qadam.py")

    dist.init_process_group("gloo")
    run(arguments.bits, arguments.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
