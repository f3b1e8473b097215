"""Hold the presets against the parameter counts that were published for them."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nbkit import Setup

PUBLISHED = {
    "llama-7b": 6_738_415_616,
    "llama-3-8b": 8_030_261_248,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen2.5-32b": 32_763_876_352,
    "qwen2.5-72b": 72_706_203_648,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_count(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(Setup(name).source))
    assert model.num_parameters() == PUBLISHED[name]
