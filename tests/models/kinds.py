"""Hold a tiny config of each kind of model."""

TEXT = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "pad_token_id": 0}
IMAGE = {key: value for key, value in TEXT.items() if key != "vocab_size"} | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 64, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
WAVE = {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [3, 3], "num_conv_pos_embeddings": 4}


def config(architecture, model_type, **sizes):
    return {"architectures": [architecture], "model_type": model_type, **sizes}


KINDS = {
    "reward": config("Qwen2ForSequenceClassification", "qwen2", num_labels=1, **DECODER),
    "masked": config("BertForMaskedLM", "bert", **TEXT),
    "encoder-decoder": config("T5ForConditionalGeneration", "t5", decoder_start_token_id=0, **T5),
    "vision": config("ViTForImageClassification", "vit", num_labels=3, **IMAGE),
    "speech": config("WhisperForConditionalGeneration", "whisper", num_mel_bins=4, max_source_positions=8, **SEQ2SEQ),
    "vision-language": config(
        "LlavaForConditionalGeneration",
        "llava",
        text_config={"model_type": "llama", **DECODER},
        vision_config={"model_type": "clip_vision_model", **IMAGE},
        image_token_index=63,
    ),
    "experts": config("MixtralForCausalLM", "mixtral", num_local_experts=4, **DECODER),
    "ctc": config("Wav2Vec2ForCTC", "wav2vec2", num_conv_pos_embedding_groups=2, **WAVE, **TEXT),
    "tokens": config("BertForTokenClassification", "bert", num_labels=3, **TEXT),
    "spans": config("BertForQuestionAnswering", "bert", **TEXT),
    "choices": config("BertForMultipleChoice", "bert", **TEXT),
    "labels": config("RobertaForSequenceClassification", "roberta", problem_type="multi_label_classification", **TEXT),
    "entailment": config("BartForSequenceClassification", "bart", num_labels=3, **SEQ2SEQ),
    "contrastive": config("CLIPModel", "clip", text_config=TEXT, vision_config=IMAGE, projection_dim=8),
    "convolutional": config("ResNetForImageClassification", "resnet", embedding_size=4, hidden_sizes=[8], depths=[1]),
}
