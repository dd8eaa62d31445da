"""Record the runs in this directory. It needs `paddlepaddle` (3.3.1 made these), and not torch.

Each run trains, saves NAME.pdparams and NAME.pdopt, and trains on. NAME.npz holds what follows the
save, in Paddle's own layouts: the model's output, the gradients and the final weights.
"""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import Adam, AdamW, Lamb, Momentum

HERE = Path(__file__).parent
STEPS_AFTER = 3
BLOCK = paddle.base.framework.default_main_program().global_block()


class Model(nn.Layer):
    """Tied and frozen weights, buffers, and square matrices whose layout no shape gives away."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 4)
        self.conv = nn.Conv1D(4, 4, 1)
        self.norm = nn.BatchNorm1D(4)
        self.square = nn.Linear(4, 4)
        self.again = self.square
        self.head = nn.Linear(4, 3)
        self.head.bias.stop_gradient = True

    def forward(self, tokens):
        x = self.norm(self.conv(self.embedding(tokens).transpose([0, 2, 1]))).mean(-1)
        return self.head(self.again(self.square(x).tanh()))


def with_masters(model, optimizer, make_optimizer, dtype):
    """The 16-bit model and `multi_precision` optimizer whose masters are `model`'s weights.

    Paddle's CPU build has no 16-bit step, so the numbers are the float32 run's. Their keys, dtypes
    and layout in the files are still Paddle's own.
    """
    twin = Model()
    twin.set_state_dict(model.state_dict())
    twin.to(dtype=dtype)
    twin_optimizer = make_optimizer(twin.parameters())
    for weight, half in zip(model.parameters(), twin.parameters(), strict=True):
        if not weight.stop_gradient:
            twin_optimizer._create_accumulators(BLOCK, [half])
            master = twin_optimizer._master_weights[half.name]
            master.set_value(weight)
            for kind, tensors in optimizer._accumulators.items():
                twin_optimizer._accumulators[kind][master.name].set_value(tensors[weight.name])
    return twin, twin_optimizer


def record(name, make_optimizer, *, steps=4, dtype="float32", half=None, protocol=4, reopen=False):
    paddle.seed(0)
    random = np.random.default_rng(0)
    tokens = paddle.to_tensor([[0, 1, 2], [3, 3, 1]])
    model = Model()
    model(tokens)  # moves the running statistics
    model.eval()
    model.to(dtype=dtype)
    weights = {key: w for key, w in model.named_parameters() if not w.stop_gradient}

    def step(optimizer):
        # Sixteenths, which every dtype holds exactly.
        grads = {key: random.integers(-32, 33, w.shape) / 16 for key, w in weights.items()}
        for key, weight in weights.items():
            weight.grad = paddle.to_tensor(grads[key].astype("float32")).astype(dtype)
        optimizer.step()
        return grads

    if reopen:  # a second optimizer numbers its keys from 1
        step(make_optimizer(model.parameters()))
    optimizer = make_optimizer(model.parameters())
    schedule = optimizer._learning_rate
    for _ in range(steps):
        step(optimizer)
        if isinstance(schedule, paddle.optimizer.lr.LRScheduler):
            schedule.step()
    saved = with_masters(model, optimizer, make_optimizer, half) if half else (model, optimizer)
    for owner, suffix in zip(saved, ("pdparams", "pdopt"), strict=True):
        paddle.save(owner.state_dict(), str(HERE / f"{name}.{suffix}"), protocol=protocol)

    recorded = {"tokens": tokens.numpy(), "output": model(tokens).numpy()}
    later = [step(optimizer) for _ in range(STEPS_AFTER)]
    for key, weight in weights.items():
        recorded[f"grads/{key}"] = np.stack([grads[key] for grads in later]).astype("float32")
        recorded[f"final/{key}"] = weight.numpy()
    np.savez_compressed(HERE / f"{name}.npz", **recorded)


def adamw(**options):
    return lambda weights: AdamW(0.01, parameters=weights, weight_decay=0.1, **options)


def scheduled_adamw(weights):
    return AdamW(paddle.optimizer.lr.StepDecay(0.04, 2, 0.5), parameters=weights, weight_decay=0.1)


def momentum(**options):
    return lambda weights: Momentum(0.01, 0.9, weights, use_nesterov=True, **options)


RUNS = {
    "adamw_scheduler": {"make_optimizer": scheduled_adamw, "reopen": True},
    "adamw_float64": {"make_optimizer": adamw(), "dtype": "float64"},
    "adamw_underflow": {"make_optimizer": adamw(beta1=0.5, beta2=0.7), "steps": 400},
    "adamw_1500_steps": {"make_optimizer": adamw(), "steps": 1500},
    "adam_amsgrad": {
        "make_optimizer": lambda weights: Adam(0.01, 0.8, 0.9, parameters=weights, amsgrad=True),
        "protocol": 2,
    },
    "lamb": {"make_optimizer": lambda weights: Lamb(0.01, 0.1, parameters=weights), "protocol": 3},
    "momentum": {"make_optimizer": momentum()},
    "adamw_bfloat16": {"make_optimizer": adamw(multi_precision=True), "half": "bfloat16"},
    "adamw_float16": {"make_optimizer": adamw(multi_precision=True), "half": "float16"},
    "momentum_float16": {"make_optimizer": momentum(multi_precision=True), "half": "float16"},
}

if __name__ == "__main__":
    for name, settings in RUNS.items():
        record(name, **settings)
