import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import nbkit
from nbkit import embeddings
from nbkit.embeddings.max_probability import Head


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of small products take ten times as long on threads that wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_rows_have_a_closed_form():
    weight = torch.tensor([[0.3, 0.0, 0.0, 0.0], [0.0, 0.4, 0.0, 0.0]])
    margin = 0.5 * math.sqrt(4)  # the rows' distance times the radius
    assert Head(weight, None, torch.nn.RMSNorm(4)).ceiling(0) == pytest.approx(1 / (1 + math.exp(-margin)), abs=2e-3)


@pytest.mark.parametrize("kind", [torch.nn.RMSNorm, torch.nn.LayerNorm])
def test_training_the_hidden_state_reaches_the_ceiling_and_no_further(kind):
    torch.manual_seed(0)
    head, norm = torch.nn.Linear(16, 900), kind(16)
    head.weight.data[:5] = 4 * head.weight[0] + 0.02 * torch.randn(5, 16)
    for parameter in norm.parameters():
        parameter.data += 0.3 * torch.randn(16)
    ceiling = Head(head.weight, head.bias, norm).ceiling(0)
    hidden, best = torch.randn(16, requires_grad=True), 0
    optimizer = torch.optim.Adam([hidden], 0.05)
    for _ in range(400):
        optimizer.zero_grad()
        (loss := -head(norm(hidden)).log_softmax(0)[0]).backward()
        optimizer.step()
        best = max(best, math.exp(-loss.item()))
    assert ceiling - 0.005 < best <= ceiling + 1e-6 < 0.9


@pytest.mark.slow
@pytest.mark.long
def test_a_real_base_model():
    base = embeddings.untrained_tokens("HuggingFaceTB/SmolLM2-135M").set_index("token")
    assert base.loc["<|im_end|>"].id == 2 and base.loc["<|im_end|>"].ceiling == pytest.approx(0.176, abs=0.003)
    assert "<|endoftext|>" not in base.index


@pytest.mark.slow
@pytest.mark.long
def test_real_models_that_learnt_their_tokens():
    assert "<|im_end|>" not in set(embeddings.untrained_tokens("HuggingFaceTB/SmolLM2-135M-Instruct").token)
    assert embeddings.untrained_tokens("gpt2").empty


@pytest.mark.slow
def test_it_needs_only_the_head_and_the_final_norm(tmp_path):
    shutil.copytree(whole := nbkit.tiny("tiny-llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(tmp_path, max_shard_size="20KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for name in set(files.values()) - {files["lm_head.weight"], files["model.norm.weight"]}:
        (tmp_path / name).unlink()
    assert embeddings.untrained_tokens(tmp_path).equals(found := embeddings.untrained_tokens(whole)) and len(found) == 3
