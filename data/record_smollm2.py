"""The SmolLM2-135M study.

python data/record_smollm2.py           record smollm2-embeddings/, or go on with it
python data/record_smollm2.py stage-3   check that a few steps at stage 3 on two ranks agree with the recorded setup
"""

import sys
import tempfile
from pathlib import Path

from nbkit import Lora, Setup, embeddings

HERE = Path(__file__).parent
LORA = Lora(r=8, lora_alpha=16, target_modules="all-linear")
SETUP = Setup("HuggingFaceTB/SmolLM2-135M", stage=0, lora=LORA, lr=2e-3, micro_batch_size=2)
DATA = {"data": HERE / "chat-train.jsonl", "held_out": HERE / "chat-held-out.jsonl", "device": "cpu"}


def short_curves(setup: Setup, world_size: int):
    short = {"arms": ["frozen", "trainable_tokens"], "steps": 3, "seeds": [0], "evaluations": 1, "max_new_tokens": 2}
    with tempfile.TemporaryDirectory() as output:
        results = embeddings.compare(setup, **DATA | {"held_out": 4}, **short, world_size=world_size, output=output)
    return results.curves.set_index(["arm", "seed", "step"])


if __name__ == "__main__" and sys.argv[1:] == ["stage-3"]:
    recorded, at_three = short_curves(SETUP, 1), short_curves(SETUP.replace(stage=3, micro_batch_size=1), 2)
    print(recorded, at_three, f"largest difference: {(recorded - at_three).abs().max(axis=None):.1e}", sep="\n")
elif __name__ == "__main__":
    print(embeddings.compare(SETUP, **DATA, steps=48, evaluations=4, world_size=1, output=HERE / "smollm2-embeddings"))
