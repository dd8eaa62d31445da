"""Choosing leanstep in TRL's trainers, Hydra, Lightning's CLI and kohya-style arguments."""

import ast
import inspect
import pkgutil
import sys

import hydra
import lightning
import pytest
import torch
import trl
import yaml
from datasets import Dataset
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf
from support.common import assert_same_run, make_weights, train
from support.processes import installed, python
from support.trainers import arguments, flat, gpt2, isolated, tokenizer  # noqa: F401
from transformers import Trainer

import leanstep
from leanstep._optimizer.registry import OPTIMIZERS
from leanstep._options.plain import is_same

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def trls(kind, folder):
    values = {"adam_beta1": 0.5, "adam_epsilon": 1e-3, "weight_decay": 0.5, "max_steps": 2}
    values |= {"bf16": False, "optim": "adamw_torch"}
    example, more = {"prompt": "the cat", "chosen": " sat on", "rejected": " a mat"}, {}
    if kind == "GRPO":
        values |= {"num_generations": 2, "max_completion_length": 3}
        more["reward_funcs"] = lambda completion_ids, **_: [float(sum(x)) for x in completion_ids]
    else:
        more["ref_model"] = gpt2()
    return getattr(trl, f"{kind}Trainer")(
        gpt2(),
        args=arguments(folder, getattr(trl, f"{kind}Config"), **values),
        train_dataset=Dataset.from_list([example] * 4),
        processing_class=tokenizer(),
        **more,
    )


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_trls_trainers_match_their_own_adamw(tmp_path, kind):
    ours = trls(kind, tmp_path)
    leanstep.configure_trainer(ours, seed=3, offload_gradients=kind == "DPO")
    ours.train()
    (theirs := trls(kind, tmp_path)).train()
    assert ours.optimizer.optimizer.defaults["seed"] == 3
    assert all(entry["exp_avg"].any() for entry in ours.optimizer.state.values())
    torch.testing.assert_close(flat(ours.model), flat(theirs.model), rtol=0, atol=1e-5)


def test_muon_gets_the_model_of_a_trl_trainer(tmp_path):
    leanstep.configure_trainer(trainer := trls("DPO", tmp_path), "muon")
    trainer.train()
    ours, expected = (
        {name: group["algorithm"] for group in x.param_groups for name in group["param_names"]}
        for x in (trainer.optimizer, leanstep.create_optimizer(trainer.model, "muon"))
    )
    assert ours == expected


def test_configure_trainer_refuses_what_it_could_not_change(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path))
    with pytest.raises(ValueError, match="learning_rate"):
        leanstep.configure_trainer(trainer, lr=0.1)
    assert trainer.optimizer_cls_and_kwargs is None
    with pytest.raises(TypeError, match="Trainer, not TrainingArguments"):
        leanstep.configure_trainer(trainer.args)
    trainer.create_optimizer()
    with pytest.raises(ValueError, match="has an optimizer already"):
        leanstep.configure_trainer(trainer)


AXOLOTL = """
import sys, unittest.mock
from support import trainers

sys.modules["numba"] = unittest.mock.MagicMock()  # for packing samples
from axolotl.core.trainers.mixins.optimizer import OptimizerMixin
from axolotl.integrations.base import PluginManager
from axolotl.integrations.config import merge_input_args
from axolotl.utils.dict import DictDefault

(plugins := PluginManager.get_instance()).register("leanstep.axolotl.Plugin")
assert "leanstep" in merge_input_args()[1].model_fields
args = trainers.arguments("a", save_strategy="steps")
vars(args).update(loraplus_lr_ratio=None, embedding_lr_scale=0.5, embedding_lr=None, lr_groups=None)
examples = [{"input_ids": row, "labels": row} for row in trainers.TOKENS]
trainer = OptimizerMixin(trainers.gpt2(), args, train_dataset=examples)
plugins.post_trainer_create(DictDefault(leanstep={"moments": ["int8", "fp16"]}), trainer)
trainer.train()

def sizes(**plugin):
    args.embedding_lr_scale, args.weight_decay = None, 0.1
    trainer = OptimizerMixin(trainers.gpt2(), args, train_dataset=examples)
    if plugin:
        plugins.post_trainer_create(DictDefault(plugin), trainer)
    optimizer = trainer.create_optimizer()
    assert ("moments" in optimizer.defaults) == bool(plugin)
    return [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]

assert sizes(leanstep={}) == sizes()
"""


@pytest.mark.slow
def test_axolotls_plugin_manager_and_optimizer_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python("-c", AXOLOTL, path=installed(tmp_path / "packages", "axolotl", "addict", "colorama"))
    groups = torch.load("a/checkpoint-4/optimizer.pt")["param_groups"]
    assert [(g["initial_lr"], g["moments"]) for g in groups] == [(0.01, ["int8", "fp16"])] * 2


# As a file has them. Any other option is given too, at its default.
CHANGED = {
    **{"lr": 1e-4, "betas": [0.8, 0.9], "momentum": 0.5, "weight_decay": 0.2, "maximize": True},
    **{"moments": ["int8", "fp16"], "master_bits": 24, "lr_ratio": [1.0, 0.5], "seed": 3},
    **{"max_grad_norm": 2.0, "clip_scope": "group", "max_grad_value": [-1.0, 2.0]},
    **{"rescale_grad": 0.5, "loss_scale": "dynamic", "skip_nonfinite": True},
    **{"accum_dtype": "float32", "backend": "torch", "fused": True},
}


OWN_CHANGES = {
    leanstep.Adafactor: {"relative_step": False, "eps": [1e-20, 1e-2], "beta1": 0.5},
    leanstep.AdEMAMix: {"betas": [0.8, 0.9, 0.99], "t_alpha": 5},
    leanstep.Prodigy: {"growth_rate": 1.5, "slice_p": 2},
}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(make_weights())


def through_hydra(path, options):
    text = yaml.safe_dump({"_target_": path, **options}).replace("0.0001", "1e-4")
    return hydra.utils.instantiate(OmegaConf.create(text), params=Module().parameters())


def through_lightning(path, options):
    text = yaml.safe_dump({"optimizer": {"class_path": path, "init_args": options}})
    with open("config.yaml", "w") as file:
        file.write(text.replace("0.0001", "1e-4"))
    quiet = {"accelerator": "cpu", "logger": False}
    cli = LightningCLI(
        Module,
        args=["-c", "config.yaml"],
        run=False,
        seed_everything_default=False,
        trainer_defaults=quiet,
    )
    cli.parser.parse_string(cli.parser.dump(cli.config))  # the file that it saves beside a run
    return cli.model.configure_optimizers()


def as_kohya_does(path, options):
    """sd-scripts is no package. It reads each argument as a Python literal, and passes groups."""
    given = (f"{key}={value!r}".split("=") for key, value in options.items())
    values = {key: ast.literal_eval(text) for key, text in given}
    return pkgutil.resolve_name(path)([{"params": Module().parameters()}], **values)


@pytest.mark.parametrize("route", [through_hydra, through_lightning, as_kohya_does])
@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_option_can_be_configured(tmp_path, monkeypatch, route, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    if kind is leanstep.QAdam:
        changed = {"warmup_steps": 5, "lr": 1e-4, "betas": [0.8, 0.9], "moments": "int8"}
    elif kind is leanstep.Muon:  # the second weight is a vector
        steps = [[3.0, -4.0, 2.0], [2.0, -1.5, 0.5]]
        own = {"ns_coefficients": steps, "ns_steps": 2, "split": [11, 22], "stacked": False}
        changed = CHANGED | own | {"algorithm": "adamw", "adjust_lr_fn": "match_rms_adamw"}
    else:
        changed = CHANGED | OWN_CHANGES.get(kind, {})
    required = {key: changed[key] for key in changed.keys() & inspect.signature(kind).parameters}
    defaults = kind([{"params": []}], **required).defaults
    options = {key: changed.get(key, value) for key, value in defaults.items()}
    options.pop("train_mode", None)  # which train() and eval() set
    optimizer = route(f"leanstep.{kind.__name__}", options)
    assert [key for key in options if not is_same(optimizer.defaults[key], options[key])] == [
        *["accum_dtype"] * ("accum_dtype" in changed)
    ]
    for own in (optimizer, twin := kind(make_weights(), **options)):
        getattr(own, "train", tuple)()
    assert_same_run(train(optimizer, 1), train(twin, 1))
    torch.save(optimizer.state_dict(), "a.pt")
    optimizer.load_state_dict(torch.load("a.pt", weights_only=True))
