"""Write chat-train.jsonl, chat-held-out.jsonl and preferences.jsonl from templates: python data/make_chat.py"""

import itertools
import json
import random
from pathlib import Path

NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kim", "Leo"]
THINGS = ["boat", "cup", "door", "hat", "kite", "lamp", "map", "pen", "ring", "sock", "tent", "van"]
COLOURS = ["red", "blue", "green", "black", "white", "pink", "brown", "grey"]
PLACES = ["garden", "kitchen", "park", "shop", "library", "attic", "office", "barn"]
TEMPLATES = [
    ("What colour is the {0} {1}?", "The {1} is {0}.", COLOURS, THINGS),
    ("{0} is in the {1}. Where is {0}?", "{0} is in the {1}.", NAMES, PLACES),
    ("Thank {0} for the {1}.", "Thank you for the {1}, {0}!", NAMES, THINGS),
    ("Ask {0} to come to the {1}.", "{0}, please come to the {1}. We are waiting.", NAMES, PLACES),
]
HELD_OUT = 32


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    chats = [
        {
            "messages": [
                {"role": "user", "content": ask.format(*two)},
                {"role": "assistant", "content": say.format(*two)},
            ]
        }
        for ask, say, *words in TEMPLATES
        for two in itertools.product(*words)
    ]
    random.Random(0).shuffle(chats)
    write("chat-held-out.jsonl", chats[:HELD_OUT])
    write("chat-train.jsonl", chats[HELD_OUT:])
    sums = itertools.product(range(2, 6), range(3, 7))
    pairs = [
        {"prompt": f"What is {a} plus {b}?", "chosen": f" It is {a + b}.", "rejected": " No idea."} for a, b in sums
    ]
    write("preferences.jsonl", pairs)


if __name__ == "__main__":
    main()
