"""What `train` feeds the model, against what the collators of transformers and TRL make of the same examples."""

import shutil
import warnings

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

import nbkit
from nbkit import Setup, SetupError
from nbkit.training.collate import Collator

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% if brief %}Be brief.{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = [{"role": "user", "content": "Cold?"}, {"role": "assistant", "content": "", "tool_calls": TOOLS}]
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer and chat template both write BOS, as Llama 3's do."""
    folder = shutil.copytree(nbkit.tiny("tiny-llama"), tmp_path_factory.mktemp("bos") / "model")
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = "<|im_start|>"
    inner.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    special = {"bos_token": bos, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )
    return str(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def collate(folder):
    return Collator(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


def lists(batch, keys=None):
    return {key: batch[key].tolist() for key in keys or batch}


def test_chats_are_those_of_trl(collate, folder, tmp_path):
    chats = [
        {"messages": CALL, "tools": TOOLS, "chat_template_kwargs": {"brief": False}},
        {"messages": HELLO, "tools": None, "chat_template_kwargs": {"brief": True}},
    ]
    data = datasets.Dataset.from_list(chats)
    args = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = trl.SFTTrainer(folder, args, train_dataset=data)
    expected = lists(trainer.data_collator(list(trainer.train_dataset)), ["input_ids", "attention_mask", "labels"])
    assert lists(collate(chats)) == lists(collate(list(data))) == expected
    assert [ids.count(1) for ids in expected["input_ids"]] == [1, 1] and collate.notes == {}


def test_texts_are_those_of_the_trainer(collate, tokenizer):
    texts = ["Short.", "Rather longer."]
    theirs = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(text) for text in texts])
    expected = lists(theirs, ["input_ids", "attention_mask", "labels"])
    assert lists(collate(texts)) == lists(collate([{"text": tokenizer.bos_token + text} for text in texts])) == expected
    assert collate.notes == {}


def test_an_encoder_gets_its_mask_and_token_types(tokenizer):
    collate = Collator(transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)), None)
    rows = [
        {"input_ids": [5, 6], "token_type_ids": [0, 1], "label": 1},
        {"input_ids": [5, 6, 7], "token_type_ids": [0, 1, 1], "label": 0},
    ]
    assert lists(collate(rows)) == lists(transformers.DataCollatorWithPadding(tokenizer)(rows))


def test_targets_have_their_own_length(tokenizer):
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    rows = [{"input_ids": [5], "labels": [9, 8, 1]}, {"input_ids": [5, 6, 7, 1], "labels": [7, 1]}]
    batch = Collator(transformers.T5ForConditionalGeneration(config), None)(rows)
    assert lists(batch) == lists(transformers.DataCollatorForSeq2Seq(tokenizer)(rows))


def test_images_reach_the_model_though_a_row_has_none():
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4, **SIZES}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **SIZES}, vision_config=vision, image_token_index=31
    )
    model, image = transformers.LlavaForConditionalGeneration(config), torch.rand(3, 4, 4)
    batch = Collator(model, None)([{"input_ids": [1, 2]}, {"input_ids": [1, 31, 2], "pixel_values": image}])
    model(**batch).loss.backward()
    assert batch["pixel_values"].equal(image[None]) and model.model.multi_modal_projector.linear_1.weight.grad.any()


def test_keys_that_only_some_rows_have(collate):
    rows = [
        {"input_ids": [5, 6]},
        {"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1], "position_ids": [0, 0, 1]},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7], "inputs_embeds": [[1.0]] * 3},
    ]
    assert lists(collate(rows)) == {
        "input_ids": [[5, 6, 0], [0, 6, 7], [5, 6, 7]],
        "attention_mask": [[1, 1, 0], [0, 1, 1], [1, 1, 1]],
        "position_ids": [[0, 1, 0], [0, 0, 1], [0, 1, 2]],
        "labels": [[5, 6, -100], [-100, 6, 7], [-100, -100, 7]],
    }
    assert "only 1 of a batch's 3 examples" in collate.notes["key inputs_embeds"]


def test_packed_rows_get_no_mask_that_would_join_them(collate):
    batch = collate([{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}])
    assert "attention_mask" not in batch and batch["labels"].tolist() == [[-100, 6, -100, 8]]


def test_labels_beside_a_text_are_cut_with_it(collate):
    batch = collate([{"text": "x" * 600, "labels": [-100] * 500 + [7] * 101}])
    assert batch["input_ids"].shape == (1, 512) and batch["labels"][0, 499:].tolist() == [-100] + [7] * 12
    assert "601 tokens is cut to its first 512" in collate.notes["cut"]


@pytest.mark.parametrize(
    ("example", "key"),
    [
        ({"text": "Good film.", "label": 1}, "label"),
        ({"text": "Good film.", "labels": 1}, "labels"),
        ({"text": "Good film.", "messages": HELLO}, "messages"),
        ({"input_ids": [5, 6], "id": "a"}, "id"),
        ({"input_ids": [5, 6], "completion_mask": [0, 1]}, "completion_mask"),
        ({"messages": [HELLO[0] | {"name": "Ada"}]}, "name"),
        ({"messages": HELLO, "documents": [{"text": "A page."}]}, "documents"),
    ],
)
def test_what_is_left_out_is_named(collate, example, key):
    assert collate([example]).keys() == {"input_ids", "labels", "attention_mask"}
    (note,) = collate.notes.values()
    assert repr(key) in note


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"prompt": "a", "completion": "b"}], "give no text, messages.*'prompt' does not reach"),
        ([{"input_ids": [5, 6, 7], "labels": [6, 7]}], "each of an example's 3 tokens"),
        (["Some text.", {"id": 1}], "Only 1 of a batch's 2"),
        ([{"messages": "Hi"}], "list of dicts"),
        ([{"messages": HELLO, "tools": "weather"}], "not JSON"),
        ([5], "list of token ids"),
    ],
)
def test_refusals(collate, examples, message):
    with pytest.raises(SetupError, match=message):
        collate(examples)


class OnlyTokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = torch.nn.Embedding(16, 2), []

    def forward(self, input_ids):
        self.seen.append(input_ids[0, 0].item())
        return self.table(input_ids).pow(2).mean()


class Wrapper(torch.nn.Module):
    def forward(self, **batch):
        return batch


def test_a_forward_of_ones_own():
    rows = [{"input_ids": [5, 6], "weight": 0.5}, {"input_ids": [5, 6, 7], "weight": 2.0}]
    assert Collator(Wrapper(), None)(rows).keys() == {"input_ids", "labels", "attention_mask", "weight"}
    collate = Collator(OnlyTokens(), None)
    assert collate(rows).keys() == {"input_ids"} and collate.notes.keys() == {"key weight", "padding"}


@pytest.mark.slow
def test_on_ranks(launch, capsys):
    ranks = launch(Setup(OnlyTokens, stage=1, micro_batch_size=1))
    first, other = [[i, 1] for i in range(6)], [{"input_ids": [i, 1], "id": i} for i in range(10, 16)]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ranks.train(1, first)
        ranks.train(2, other)
        ranks.train(1, [list(ids) for ids in first])
    assert ranks.run("model.seen") == [[0, 10, 12, 2], [1, 11, 13, 3]]
    (warning,) = (warning for warning in said if "does not reach" in str(warning.message))
    assert "'id'" in str(warning.message) and warning.filename == __file__
    assert ranks.verify(data=other).ok.all()
    assert "".join(capsys.readouterr()).count("'id' does not reach the model") == 1
