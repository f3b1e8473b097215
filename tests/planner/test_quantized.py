"""Hold quantized plans against the QLoRA paper's figures and, where it is installed, against bitsandbytes."""

import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import nbkit
from nbkit import Lora, Setup, SetupError

SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
DOUBLE = NF4 | {"bnb_4bit_use_double_quant": True}


def plan(quantization, world_size=2, **changes):
    setup = Setup(SMALL | {"quantization_config": quantization}, stage=2, dtype="bf16", lora=Lora())
    return nbkit.plan(setup.replace(**changes), world_size)


@pytest.mark.parametrize(("quantization", "bits"), [(NF4, 4.5), (DOUBLE, 4.127)])
def test_bits_for_each_weight(quantization, bits):
    """Dettmers et al. 2023, section 3: the scales take 0.5 bits a weight, and 0.127 in double quantization."""
    table = plan(quantization, 1).set_index("parameter")
    weight = table.loc["base_model.model.model.layers.0.mlp.up_proj.weight"]
    assert 8 * weight.param_bytes / (256 * 512) == pytest.approx(bits, abs=1e-3)
    assert (weight.param_dtype, table.param_dtype["base_model.model.lm_head.weight"]) == ("uint8", "bfloat16")
    assert "4-bit" in weight.setup


def test_stage_3_partitions_the_weights_and_not_their_scales():
    table = plan(NF4 | {"bnb_4bit_quant_storage": "bfloat16"}, stage=3)
    assert set(table[table.parameter.str.contains("up_proj")].param_bytes) == {256 * 512 // 4 + 256 * 512 // 16}


@pytest.mark.parametrize(
    ("quantization", "changes", "message"),
    [
        ({"load_in_8bit": True}, {"stage": 3}, "quantized to 8 bits"),
        (NF4, {"lora": None}, "cannot be trained"),
        ({"quant_method": "gptq", "bits": 4}, {}, "not this gptq quantization"),
    ],
)
def test_refusals(quantization, changes, message):
    with pytest.raises(SetupError, match=message):
        plan(quantization, **changes)


@pytest.mark.parametrize("settings", [NF4, DOUBLE | {"bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}])
def test_bytes_are_those_of_bitsandbytes(settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = AutoModelForCausalLM.from_pretrained(
        nbkit.tiny("tiny-llama"), dtype="bfloat16", quantization_config=BitsAndBytesConfig(**settings)
    )
    model.config.save_pretrained(tmp_path)
    saved, real = model.state_dict(), []
    for name, weight in model.named_parameters():
        scales = [f"{name}.absmax", f"{name}.nested_absmax", name.removesuffix("weight") + "SCB"]
        size = weight.nbytes + sum(saved[key].nbytes for key in scales if key in saved)
        real.append([tuple(weight.shape), str(weight.dtype).removeprefix("torch."), size])
    table = nbkit.plan(Setup(tmp_path / "config.json", stage=2, dtype="bf16", lora=Lora()), 1)
    assert table[~table.trainable][["full_shape", "param_dtype", "param_bytes"]].to_numpy().tolist() == real


@pytest.mark.long
def test_stage_3_partitions_4_bit_weights_as_planned(launch, tmp_path):
    pytest.importorskip("bitsandbytes")
    AutoModelForCausalLM.from_pretrained(
        nbkit.tiny("tiny-llama"), dtype="bfloat16", quantization_config=BitsAndBytesConfig(**NF4)
    ).save_pretrained(tmp_path)
    ranks = launch(Setup(tmp_path, dtype="bf16", lora=Lora()))
    layout = ["parameter", "full_shape", "shard_numel", "param_dtype", "ds_id", "persistent"]
    assert nbkit.plan(ranks.setup, 2)[layout].equals(ranks.partitions()[layout])
    with pytest.raises(SetupError, match="cannot hold bitsandbytes quantization"):
        ranks.verify()
