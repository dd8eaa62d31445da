"""`leanstep fit`. test_fit_measured.py holds its figures against real training."""

import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from support.trainers import isolated  # noqa: F401
from transformers import LlamaConfig, LlamaForCausalLM

from leanstep._cli.fit import tracing
from leanstep._cli.fit.command import memory_size
from leanstep._cli.fit.inputs import sample_shape
from leanstep._cli.fit.subject import load_subject
from leanstep._cli.main import main
from leanstep._torch.private import is_fake

PARAMETERS = 8_030_261_248  # of Llama-3-8B
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
pytestmark = pytest.mark.filterwarnings("ignore")


def small_llama():
    return LlamaForCausalLM(LlamaConfig(**SMALL, vocab_size=100))


@pytest.fixture(autouse=True)
def write_the_configurations(in_empty_directory):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained("8b")
    LlamaConfig(**SMALL, vocab_size=100, architectures=["LlamaForCausalLM"]).save_pretrained(
        "llama"
    )


@pytest.fixture
def report(run):
    """With too little memory for any row, nothing is traced for a recommendation."""
    return lambda arguments: json.loads(run(f"fit --memory 0.01MB --json {arguments}"))


def edit(file, **changes):
    path = Path(file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def count(model):
    return sum(param.numel() for param in model.parameters())


def trained(model):
    return sum(param.numel() for param in model.parameters() if param.requires_grad)


def test_8b_fits_24_gb_with_both_offloads_and_checkpointing(run):
    title, _, *rows, _, advice = run("fit 8b --memory 24GB").splitlines()
    assert f"{PARAMETERS:,} parameters" in title and sum("too big" in row for row in rows) == 6
    found = [float(x) for row in rows for x in row.replace("too big", "-").split()[-3:-1]]
    # The cast row's peak is its first pass, with weights and gradients in fp32.
    each = [16, 0, 10.0625, 0, 8, 0, 7.0625, 0, 6.0625, 0, 4, 3.0625, 2, 5.0625]
    buffers = [*[0] * 10, 0.2, 0, 0.3 + 1.05, 0]
    expected = [x * PARAMETERS / 1e9 + extra for x, extra in zip(each, buffers, strict=True)]
    assert found == pytest.approx(expected, abs=0.06)
    assert advice.startswith("For batches of 1 x 2,048 tokens, with bf16 weights and activation ch")
    assert advice.endswith("--set offload=true --set offload_gradients=true SCRIPT")


def test_the_recommended_row_always_fits_with_its_activations(run):
    def answer(memory):
        return json.loads(run(f"fit llama --memory {memory}MB --tokens 512 --json"))

    rows = answer(1000)["settings"]
    sizes = [row["device_bytes"] / 1e6 for row in rows]
    assert answer(1000)["recommended"] == rows[0] | {"tokens": 512}
    assert answer(min(sizes))["recommended"] is None
    tight = answer(memory := 1.2 * min(sizes))
    assert tight["recommended"]["device_bytes"] < 0.95e6 * memory
    assert [row["fits"] for row in tight["settings"]] == [size <= memory for size in sizes]
    assert "No setting leaves room for batches of 9 x 2,048 tokens" in run(
        f"fit llama --memory {max(sizes)}MB --batch-size 9"
    )


def test_cast_weights_are_recommended_only_with_room_to_save_them(run):
    sizes = SMALL | {"hidden_size": 1024, "intermediate_size": 4096}
    LlamaConfig(**sizes, vocab_size=100).save_pretrained("wide")

    def recommended(bytes_each):
        memory = bytes_each * count(load_subject("wide", None, False).model) / 1e6
        return json.loads(run(f"fit wide --memory {memory}MB --tokens 8 --json"))["recommended"]

    assert recommended(10.5)["weights"] == "cast"
    assert recommended(9.2)["weights"] == "bf16"  # a state dict takes 4 bytes, beside the 5


def test_ranks_and_rules(report):
    muon, adamw = (report(f"llama --optimizer {rule}")["settings"] for rule in ("muon", "adamw"))
    assert muon[0]["device_bytes"] < adamw[0]["device_bytes"]
    shared = report("8b --ranks 8")["settings"]
    assert 1 / 8 < shared[0]["device_bytes"] / (16 * PARAMETERS) < 1 / 4
    assert "cast" not in [row["weights"] for row in shared]


def test_rows_that_a_rule_refuses_are_left_out(report, refused):
    qadam = report("llama --optimizer qadam")["settings"]
    assert len(qadam) == 5 and not any("offload_gradients" in row["options"] for row in qadam)
    assert qadam[0]["device_bytes"] == pytest.approx((16 + 4 + 7) * count(small_llama()), rel=0.01)
    assert "cast" not in [row["weights"] for row in report("llama --optimizer prodigy")["settings"]]
    refused("fit llama --memory 1 --optimizer qadam --ranks 2", "QAdam works with DDP")


@pytest.mark.parametrize("text", ["24GB", "24 gb", "24G", "24", "24000MB", "0.024TB"])
def test_sizes_as_users_type_them(text):
    assert memory_size(text) == pytest.approx(24e9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_as_windows_saves_it(report, encoding):
    path = Path("llama/config.json")
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding)
    assert report("llama")["parameters"] == count(small_llama())


# Adapters


def test_lora_is_pefts_on_all_linear_layers(report):
    model = peft.get_peft_model(small_llama(), peft.LoraConfig(r=4, target_modules="all-linear"))
    found = report("llama --lora 4")
    assert (found["parameters"], found["trained_parameters"]) == (count(model), trained(model))
    expected = 2 * count(small_llama()) + 16 * trained(model)
    assert found["settings"][1]["device_bytes"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapters_folder(report, refused, task):
    config = LlamaConfig.from_pretrained("llama")
    kind = LlamaForCausalLM if task == "CAUSAL_LM" else transformers.LlamaForSequenceClassification
    lora = peft.LoraConfig(task_type=task, r=4, use_dora=True, rank_pattern={"v_proj": 2})
    model = peft.get_peft_model(kind(config), lora)
    model.save_pretrained("adapter")
    edit("adapter/adapter_config.json", base_model_name_or_path="llama", init_lora_weights="pissa")
    found = report("adapter --tokens 16 --batch-size 2")
    assert (found["parameters"], found["trained_parameters"]) == (count(model), trained(model))
    refused("fit adapter --memory 1 --lora 4", "is an adapter already")
    edit("adapter/adapter_config.json", base_model_name_or_path="/gone/llama")
    refused("fit adapter --memory 1", "its base model /gone/llama")


def test_a_4_bit_configuration_is_counted_as_qlora(report, run, refused):
    expected = report("llama --lora 16 --load-in-4bit")
    edit("llama/config.json", quantization_config=FOUR_BITS)
    assert report("llama") == expected
    assert "in a LoRA of rank 16" in run("fit llama --memory 0.01MB")
    layers = sum(p.numel() for p in small_llama().model.layers.parameters() if p.dim() == 2)
    others = 2 * (count(small_llama()) - layers) + 16 * expected["trained_parameters"]
    bytes_of_layers = expected["settings"][1]["device_bytes"] - others
    assert bytes_of_layers == pytest.approx(layers * (1 / 2 + 4 / 64), rel=0.03)
    edit("llama/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    refused("fit llama --memory 1", "quantized to gptq")


# Other models


def small_unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DConditionModel(8, block_out_channels=[32], layers_per_block=1, **blocks)


def test_a_diffusers_model_and_its_pipeline(report, run):
    unet, vae = small_unet(), diffusers.AutoencoderKL()
    unet.save_config("pipeline/unet")
    vae.save_config("pipeline/vae")
    parts = {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "AutoencoderKL"]}
    parts |= {"scheduler": ["diffusers", "DDIMScheduler"], "image_encoder": [None, None]}
    Path("pipeline/model_index.json").write_text(json.dumps(parts))
    alone, whole = report("pipeline/unet"), report("pipeline")
    assert alone["trained_parameters"] == whole["trained_parameters"] == count(unet)
    added = whole["settings"][0]["device_bytes"] - alone["settings"][0]["device_bytes"]
    assert added == 2 * count(vae)
    assert "For batches of 1 x 64 tokens" in run("fit pipeline --memory 1 --lora 4")


WITHOUT_ARCHITECTURES = {
    "BertForMaskedLM": lambda: transformers.BertConfig(**SMALL),
    "ViTModel": lambda: transformers.ViTConfig(**SMALL),
    "LlamaForCausalLM": lambda: LlamaConfig(**SMALL),
    "BartForConditionalGeneration": lambda: transformers.BartConfig(
        d_model=16, encoder_layers=1, decoder_layers=1
    ),
    "Gemma3ForConditionalGeneration": lambda: transformers.Gemma3Config(
        text_config=SMALL | {"num_key_value_heads": 1}, vision_config=SMALL
    ),
}


@pytest.mark.parametrize("name", WITHOUT_ARCHITECTURES)
def test_without_architectures_no_part_is_left_out(report, name):
    config = WITHOUT_ARCHITECTURES[name]()
    config.save_pretrained("model")
    with torch.device("meta"):
        assert report("model --ranks 2")["parameters"] == count(getattr(transformers, name)(config))


def test_a_model_that_cannot_be_traced_gets_a_table_and_no_recommendation(run, refused):
    transformers.ASTConfig(**SMALL).save_pretrained("ast")
    assert run("fit ast --memory 1").endswith("the shape of its sound is not known\n")
    refused("fit ast --memory 1 --tokens 8", "cannot trace the activations of ast")


def traced(folder, tokens=16, batch_size=2):
    return tracing.trace(load_subject(folder, None, False).model, set(), batch_size, tokens, False)


SMALL_BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
VIDEO = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 24}
OTHER_INPUTS = {
    "vit": (lambda: transformers.ViTConfig(**SMALL), (3, 64, 64)),
    "clip": (
        lambda: transformers.CLIPConfig(text_config=SMALL, vision_config=SMALL),
        (3, 224, 224),
    ),
    "whisper": (
        lambda: transformers.WhisperConfig(**SMALL_BART | {"d_model": 24}),
        (80, 3000),
    ),
    "wav2vec2": (lambda: transformers.Wav2Vec2Config(**SMALL), (16 * 320,)),
    "bart's classifier": (
        lambda: transformers.BartConfig(
            **SMALL_BART, architectures=["BartForSequenceClassification"]
        ),
        None,
    ),
    "WanTransformer3DModel": (VIDEO, (16, 1, 8, 8)),
    "LTXVideoTransformer3DModel": (VIDEO | {"cross_attention_dim": 24}, (16, 128)),
}


@pytest.mark.parametrize("name", OTHER_INPUTS)
def test_images_sounds_and_videos_are_traced(name):
    config, shape = OTHER_INPUTS[name]
    if callable(config):
        config().save_pretrained("model")
    else:
        Path("model").mkdir()
        Path("model/config.json").write_text(json.dumps(config | {"_class_name": name}))
    assert sample_shape(load_subject("model", None, False).model, 16) == shape
    assert traced("model").rounded


def test_layerdrop_skips_no_layer():
    for folder, chance in (("never", 0.0), ("often", 0.99)):
        config = transformers.BartConfig(**SMALL_BART, encoder_layerdrop=chance)
        config.save_pretrained(folder)
    assert traced("often") == traced("never")


def test_a_loop_over_tokens_is_refused(refused, monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_OPERATIONS", 100)
    transformers.MambaConfig(hidden_size=16, num_hidden_layers=1).save_pretrained("mamba")
    refused("fit mamba --memory 1 --tokens 2048", "loops over so many tokens")


def test_indexing_makes_no_large_real_tensor():
    with tracing._Tally():
        rows = torch.zeros(4000, 1, dtype=torch.long)
        assert is_fake(rows[rows, rows.T])


@pytest.mark.parametrize("key", ["tie_word_embeddings", "scale_decoder_outputs"])
def test_a_head_that_only_loading_unties_is_counted(key):
    config = transformers.T5Config(d_model=16, d_ff=16, num_layers=1)
    config.save_pretrained("t5")
    tied = count(load_subject("t5", None, False).model)
    edit("t5/config.json", **{key: False})
    assert count(load_subject("t5", None, False).model) == tied + 16 * config.vocab_size


# Refusals


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "own"}, {"architectures": ["OwnForCausalLM"]}, {"architectures": None}, {}],
    ids=str,
)
def test_a_models_own_code_is_never_run_or_asked_about(report, refused, monkeypatch, changes):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it has asked"))
    Path("llama/own.py").write_text("open('ran', 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "own.Own")
    edit("llama/config.json", auto_map=classes, attn_implementation="own/kernel", **changes)
    if any(changes.values()):
        refused("fit llama --memory 1", "own code is never run")
    else:
        assert report("llama")["parameters"] == count(small_llama())
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**6}, "more than 1,000 layers"),
        ({"num_decoder_layers": 10**7}, "num_decoder_layers asks for more"),
        ({"vision_config": {"depths": [2, 10**7]}}, "depths asks for more"),
        ({"hidden_act": "SILU"}, "unknown value, 'SILU'"),
        ({"vocab_size": "100"}, "'vocab_size'.*int"),
        ({"num_labels": 10**9}, "labels"),
        ({"architectures": ["pipeline"]}, "no model named 'pipeline'"),
        ({"architectures": ["BertModel"]}, "not of its model_type"),
        ({"x": json.loads("[" * 40 + "]" * 40)}, "nested more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_configurations(refused, changes, message):
    edit("llama/config.json", **changes)
    refused("fit llama --memory 1", message)


def test_too_many_modules_under_any_key_are_refused(refused, monkeypatch):
    monkeypatch.setattr("leanstep._cli.fit.building._MOST_MODULES", 100)
    refused("fit 8b --memory 1", "more than 100 modules")


def test_other_refusals(refused):
    refused("fit absent --memory 1", "cannot build the model of absent")
    refused("fit llama/config.json --memory 1", "name the folder")
    refused("fit llama --memory 1 --optimizer shampoo", "no optimizer is named")
    with pytest.raises(SystemExit):
        main(["fit", "llama", "--memory", "lots"])
    Path("llama/config.json").write_text('{"model_type": "llama",}')
    refused("fit llama --memory 1", "not valid JSON")
