"""Record smollm2-embeddings/, or go on with it: python data/record_smollm2.py"""

from pathlib import Path

from nbkit import Lora, Setup, embeddings

HERE = Path(__file__).parent
LORA = Lora(r=8, lora_alpha=16, target_modules="all-linear")
SETUP = Setup("HuggingFaceTB/SmolLM2-135M", stage=0, lora=LORA, lr=2e-3, micro_batch_size=2)
DATA = {"data": HERE / "chat-train.jsonl", "held_out": HERE / "chat-held-out.jsonl", "device": "cpu"}

if __name__ == "__main__":
    print(embeddings.compare(SETUP, **DATA, steps=48, evaluations=4, world_size=1, output=HERE / "smollm2-embeddings"))
