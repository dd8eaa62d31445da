"""A rule from outside the package, as the page on adding one has it."""

import ast
import dataclasses
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.common import (
    DRIFT,
    MATRIX,
    assert_same_bits,
    assert_same_run,
    clones,
    drift,
    each_moment_format,
    make_weights,
    train,
    weights_of,
)
from support.pages import ROOT, blocks
from support.ranks import on_ranks
from support.sharded import gathered, place
from support.sharded import train as train_shards
from support.trainers import TOKENS, arguments, gpt2, isolated  # noqa: F401
from transformers import Trainer

import leanstep
from leanstep._cli.main import main
from leanstep.rules import Moment, Rule, select

SOURCE = blocks(ROOT / "docs" / "adding-a-rule.md", "python")[0]
page = sys.modules["rule_from_the_page"] = types.ModuleType("rule_from_the_page")
exec(SOURCE, vars(page))
RMSprop = page.RMSprop
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@each_moment_format
def test_it_follows_torch_in_every_format(moments, backend):
    ours = train(RMSprop(make_weights(), weight_decay=0.1, moments=moments, backend=backend), 8)
    theirs = train(torch.optim.RMSprop(make_weights(), weight_decay=0.1), 8)
    assert drift(weights_of(ours)[0], weights_of(theirs)[0], make_weights()[0]) < DRIFT[moments]


def test_it_loads_torchs_checkpoint_and_resumes_its_own_exactly():
    theirs = train(torch.optim.RMSprop(make_weights(), maximize=True), 3)
    ours = RMSprop(clones(weights_of(theirs)), moments="int8")
    ours.load_state_dict(theirs.state_dict())
    resumed = RMSprop(clones(weights_of(train(ours, 2, 3))), moments="int8")
    resumed.load_state_dict(ours.state_dict())
    assert_same_run(train(resumed, 2, 5), train(ours, 2, 5))
    train(theirs, 4, 3)
    assert drift(weights_of(ours)[0], weights_of(theirs)[0], make_weights()[0]) < DRIFT["int8"]


def run_placed(how):
    weight = torch.nn.Parameter(place(make_weights([MATRIX])[0].detach(), how))
    return gathered(weights_of(train_shards(RMSprop([weight], moments="int4"), 3)))


def test_it_shards():
    assert_same_bits(on_ranks(2, run_placed, "rows")[0], run_placed(None))


@pytest.mark.parametrize("name", [RMSprop, "rule_from_the_page.RMSprop"])
def test_it_is_found_as_a_class_and_by_its_path(name):
    optimizer = leanstep.create_optimizer(torch.nn.Linear(4, 4), name, weight_decay=0.5, alpha=0.9)
    assert type(optimizer) is RMSprop
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.5, 0]


@pytest.mark.parametrize("name", ["torch.optim.AdamW", torch.optim.AdamW, "no.such.Class", 3])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match=r"no optimizer is named|cannot import"):
        leanstep.create_optimizer(torch.nn.Linear(4, 4), name)


class Bare(leanstep.Optimizer):
    rule = page.RMSpropRule(False)

    def __init__(self, params, lr=0.1, alpha=0.9, **options):
        super().__init__(params, {"lr": lr, "alpha": alpha}, options)

    def read_rule(self, group):
        return self.rule, {"alpha": group["alpha"], "eps": 1}


def test_trainer_and_the_command_take_it(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=DATA)
    leanstep.configure_trainer(trainer, RMSprop, moments="int8")
    trainer.train()
    assert type(trainer.optimizer.optimizer) is RMSprop

    (tmp_path / "my_rule.py").write_text(SOURCE)
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "group = torch.optim.AdamW([torch.ones(1)]).state_dict()['param_groups'][0]\n"
        "assert (group['optimizer_class'], group['alpha']) == ('my_rule.RMSprop', 0.5)"
    )
    flags = ["--optimizer", "my_rule.RMSprop", "--set", "alpha=0.5"]
    assert main(["run", *flags, str(tmp_path / "train.py")]) == 0


def test_a_class_without_decay_refuses_one():
    train(leanstep.create_optimizer(torch.nn.Linear(4, 4), Bare), 1)
    with pytest.raises(ValueError, match="Bare has no option 'weight_decay'"):
        Bare([{"params": make_weights(), "weight_decay": 0.1}])


def test_numbers_may_follow_the_rate():
    class ByRate(Bare):
        def read_rule(self, group):
            return self.rule, {"alpha": 0, "eps": group["lr"]}

    optimizer = ByRate([weight := torch.zeros(1, requires_grad=True)])
    weight.grad, optimizer.param_groups[0]["lr"] = torch.ones(1), 3.0
    optimizer.step()
    assert weight.item() == -0.75


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_condition_on_elements_may_choose_between_numbers(dtype):
    def update(_, step):
        return step.weight - select(step.grad > 0, step.lr, -step.lr) * select(step.grad > 2, 2, 1)

    rule = dataclasses.dataclass(frozen=True)(
        type("Sign", (Rule,), {"moments": (), "update": update})
    )
    optimizer = type("Mine", (Bare,), {"rule": rule()})([weight := torch.zeros(3, dtype=dtype)])
    weight.grad = torch.tensor([1, -1, 3], dtype=dtype)
    optimizer.step()
    assert_same_bits(weight, torch.tensor([-0.1, 0.1, -0.2], dtype=dtype))


def test_the_commands_read_its_checkpoint_without_its_class(tmp_path, capsys):
    model = torch.nn.ParameterList(make_weights(dtype=torch.bfloat16))
    ours = train(RMSprop(model.named_parameters(), moments="int8"), 2)
    path, out = str(tmp_path / "run.pt"), str(tmp_path / "out.safetensors")
    torch.save({"model": model.state_dict(), "optimizer": ours.state_dict()}, path)
    assert main(["inspect", path]) == main(["export", path, out]) == 0
    assert "rule_from_the_page.RMSprop, leanstep format 4" in capsys.readouterr().out
    assert_same_bits(load_file(out), dict(ours.master_state_dict(model)))
    assert main(["convert", path, path, "--moments", "int4"]) == 0
    converted, loaded = (RMSprop(clones(weights_of(ours)), moments="int4") for _ in range(2))
    converted.load_state_dict(torch.load(path)["optimizer"])
    loaded.load_state_dict(ours.state_dict())
    assert_same_run(converted, loaded)


def test_its_codes_are_not_read_as_another_rules():
    ours = train(RMSprop(make_weights(), moments="int8"), 1)
    other = type("Mine", (Bare,), {"rule": rule_with((page.SQUARE_AVG,))})(make_weights())
    with pytest.raises(ValueError, match="saved by RMSpropRule, not by Mine"):
        other.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("alpha", [None, "0.9", float("nan"), (0.9, 0.99)])
def test_a_number_must_be_one(alpha):
    with pytest.raises((TypeError, ValueError), match="Invalid alpha"):
        Bare(make_weights(), alpha=alpha)


def rule_with(moments, decorate=dataclasses.dataclass(frozen=True)):  # noqa: B008
    return decorate(type("Mine", (Rule,), {"moments": moments, "update": lambda *_: None}))()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (page.RMSpropRule, "an instance of a Rule"),
        (rule_with((), dataclasses.dataclass), "frozen=True"),
        (rule_with((), lambda plain: plain), "frozen=True"),
        (rule_with(Moment("m")), "a tuple of Moment"),
        (rule_with(("m",)), "a tuple of Moment"),
        (rule_with((Moment("m", scaled_by=Moment("v", True)),)), "does not keep"),
    ],
)
def test_a_malformed_rule_is_refused_at_construction(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        type("Mine", (Bare,), {"rule": rule})(make_weights())


def test_built_in_rules_use_only_the_public_names():
    package = Path(leanstep.__file__).parent
    # QAdam's rule is left out: it finds its next refresh from the bits of a float.
    rules = ("*.py", "muon/rule.py", "adafactor/rule.py", "adafactor/optimizer.py")
    patterns = (*(f"_algorithms/{rule}" for rule in rules), "_transforms/average.py")
    paths = [path for pattern in patterns for path in package.glob(pattern)]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert "leanstep.rules" in modules
    assert [module for module in modules if module.startswith("leanstep._ir")] == []
