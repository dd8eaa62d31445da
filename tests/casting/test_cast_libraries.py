"""Cast weights under Trainer, Lightning and diffusers."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from support.autocast import (
    CHANCE,
    ROUNDED,
    Net,
    assert_equal,
    assert_same_move,
    autocast,
    batch,
    cast,
    masters,
    stock,
    stored_in_bf16,
    train,
    values,
)
from support.common import drift
from support.trainers import TOKENS, arguments, flat, gpt2, isolated  # noqa: F401
from transformers import GPT2LMHeadModel, Trainer

import leanstep
from leanstep._optimizer.cast_weights import cast_weights_of


def under_trainer(folder, optimizer_class, resume=None, **options):
    """The model comes from a file, whose memory its weights may share."""
    gpt2().save_pretrained(folder / "start")
    model = GPT2LMHeadModel.from_pretrained(folder / "start")
    optimizer = optimizer_class(model.parameters(), lr=0.003, **options)
    if optimizer_class is leanstep.AdamW:
        cast_weights_of(optimizer)
    changes = {"bf16": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    args = arguments(folder, save_strategy="steps", save_steps=2, **changes)
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, args, train_dataset=examples, optimizers=(optimizer, None))
    trainer.train(resume)
    return model, optimizer


def test_trainer_trains_saves_and_resumes(tmp_path):
    lean = {"moments": "int8", "master_bits": 24}
    expected, _ = under_trainer(tmp_path / "torch", torch.optim.AdamW)
    model, optimizer = under_trainer(tmp_path / "cast", leanstep.AdamW, **lean)
    assert len(stored_in_bf16(model)) == 4  # the head is tied to the table
    assert drift(flat(model), flat(expected), flat(gpt2())) < 2 * CHANCE

    last = tmp_path / "cast" / "checkpoint-4"
    assert_equal(load_file(last / "model.safetensors"), masters(model, optimizer))
    assert json.loads((last / "config.json").read_text())["dtype"] == "float32"
    resume = str(tmp_path / "cast" / "checkpoint-2")
    resumed, _ = under_trainer(tmp_path / "resumed", leanstep.AdamW, resume, **lean)
    assert_equal(values(resumed), values(model))
    prompt = {"input_ids": TOKENS[:1, :3], "max_new_tokens": 3}
    assert torch.equal(model.eval().generate(**prompt), copy.deepcopy(model).generate(**prompt))


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_stays_in_fp32_and_merges_with_every_bit(use_dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["second"], use_dora=use_dora, init_lora_weights=False)
    net = Net()
    model = peft.get_peft_model(net, config)
    net.head.requires_grad_(True)
    train(*cast(model), range(2))
    assert stored_in_bf16(net) == {"head.weight"}
    expected = copy.deepcopy(model).merge_and_unload()
    assert_equal(model.merge_and_unload().state_dict(), expected.state_dict())


def test_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.net, self.make = Net(), make

        def training_step(self, words):
            return self.net(words)

        def configure_optimizers(self):
            return self.make(self.net)[1]

    def run(make):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            accelerator="cpu", precision="bf16-mixed", max_epochs=1, gradient_clip_val=0.5, **quiet
        )
        trainer.fit(task := Task(make), iter(map(batch, range(4))))
        return task.net

    model = run(cast)
    assert stored_in_bf16(model) == ROUNDED - {"first.weight"}  # its two uses are summed in fp32
    assert_same_move(values(model), values(run(stock)))


@pytest.mark.parametrize("knows_model", [True, False])
def test_a_diffusers_model_stays_an_fp32_model(tmp_path, knows_model):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    optimizer = leanstep.AdamW(model.parameters())
    if knows_model:
        leanstep.cast_weights(model, optimizer)
    else:
        cast_weights_of(optimizer)
    for _ in range(2):
        with autocast():
            model(torch.randn(2, 3, 8, 8), 5).sample.square().mean().backward()
        optimizer.step()
    matrices = {name for name, param in model.named_parameters() if param.dim() > 1}
    assert stored_in_bf16(model) == matrices - {"conv_in.weight"}

    model.save_pretrained(tmp_path)
    loaded = diffusers.UNet2DModel.from_pretrained(tmp_path)
    assert_equal(loaded.state_dict(), masters(model, optimizer))

    def sample(unet):
        pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
        seeded = torch.Generator().manual_seed(0)
        return pipeline(generator=seeded, num_inference_steps=2, output_type="np").images

    assert (sample(model) == sample(copy.deepcopy(model))).all()
