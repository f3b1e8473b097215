"""Join examples into a batch that the model's forward takes, and note what has to be left out."""

import inspect
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ..errors import SetupError
from ..models.build import without_peft
from .examples import Notes, as_row, length

IGNORED = -100  # the label of a token that has no loss
_TARGETS = ("labels", "decoder_input_ids", "decoder_attention_mask")  # these may have a length of their own
Row = dict[str, Any]


class Collator:
    """Makes batches for one model. `.notes` gathers what did not reach it."""

    def __init__(self, model: torch.nn.Module, source: str | None) -> None:
        base: Any = without_peft(model)
        config = getattr(base, "config", None)
        arguments = inspect.signature(base.forward).parameters.values()
        named = [
            argument for argument in arguments if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        ]
        self._named = {argument.name for argument in named}
        self._required = [argument.name for argument in named if argument.default is argument.empty]
        self._of_transformers = str(getattr(base.forward, "__module__", "")).startswith("transformers.")
        # The **kwargs of transformers' own models swallow what they do not know, so only their named arguments count.
        self._takes_any = any(a.kind is a.VAR_KEYWORD for a in arguments) and not self._of_transformers
        generates = isinstance(base, transformers.GenerationMixin)
        self._causal = generates and not getattr(config, "is_encoder_decoder", False)
        self._pad_id = max(getattr(config, "pad_token_id", None) or 0, 0)
        self._source = source
        self.notes: Notes = {}

    def __call__(self, examples: list) -> dict[str, Any]:
        rows = [self._row(example) for example in examples]
        with_tokens = sum("input_ids" in row for row in rows)
        if 0 < with_tokens < len(rows):
            raise SetupError(
                f"Only {with_tokens} of a batch's {len(rows)} examples have text, messages or input_ids. "
                "Drop the others from data."
            )
        if with_tokens:
            self._add_labels(rows)
            self._add_masks(rows)
        keys = dict.fromkeys(key for row in rows for key in row)
        batch = {key: column for key in keys if (column := self._column(key, rows)) is not None}
        missing = [name for name in self._required if name not in batch]
        if missing or not batch:
            lack = ", ".join(missing) or "text, messages, input_ids or any other argument of the model's forward"
            raise SetupError(" ".join([f"The examples give no {lack}.", *self.notes.values()]))
        return batch

    def _takes(self, key: str) -> bool:
        return key in self._named or self._takes_any

    def _leave_out(self, key: str, why: str) -> None:
        self.notes.setdefault(f"key {key}", f"The examples' {key!r} does not reach the model: {why}.")

    def _row(self, example: Any) -> Row:
        """Return the example's row, without the keys that the forward does not take."""
        row = as_row(example, self._source, self.notes)
        if self._causal and "labels" in row and (count := length(row.get("input_ids"))):
            self._check_labels(row, count, tokenized=example.get("input_ids") is None)
        if self._of_transformers and not self._causal and "label" in row and "labels" not in row:
            row["labels"] = row.pop("label")  # as the Trainer's collators do
        for key in row:
            if not self._takes(key):
                self._leave_out(key, "its forward has no such argument")
        return {key: value for key, value in row.items() if self._takes(key)}

    def _check_labels(self, row: Row, count: int, tokenized: bool) -> None:
        """Refuse labels that do not fit the user's own `input_ids`. Beside a text, leave them out with a note."""
        if length(row["labels"]) == count:
            return
        why = f"a causal LM needs a label for each of an example's {count} tokens"
        if not tokenized:
            raise SetupError(
                f"The labels {row['labels']!r:.60} do not fit: {why}. Use {IGNORED} where there is no loss."
            )
        self._leave_out("labels", f"{why}, so it learns the text instead")
        del row["labels"]

    def _add_labels(self, rows: list[Row]) -> None:
        """Give each row without labels its own tokens to predict, if the forward takes labels."""
        for row in rows:
            count = length(row["input_ids"])
            if count is None or _tensor(row["input_ids"]) is None:
                raise SetupError(
                    f"An example should be a text, a list of token ids or a dict; got {row['input_ids']!r:.80}."
                )
            predicts = self._takes("labels") and (self._causal or "labels" not in row)
            if count < (2 if predicts else 1):
                raise SetupError(
                    "An example has fewer than 2 tokens, which leaves nothing to predict. Drop it from data."
                )
            if predicts and "labels" not in row:
                row["labels"] = labels = torch.as_tensor(row["input_ids"]).long().clone()
                if "attention_mask" in row and length(row["attention_mask"]) == count:
                    mask = torch.as_tensor(row["attention_mask"])
                    if mask.shape == labels.shape:
                        labels[mask == 0] = IGNORED
                if self._is_packed(row):  # one text does not predict the start of the next
                    labels[torch.as_tensor(row["position_ids"]) == 0] = IGNORED

    def _is_packed(self, row: Row) -> bool:
        """Tell whether the row holds several texts, each with positions that start at 0."""
        if not self._causal or "position_ids" not in row or "attention_mask" in row:
            return False
        positions = torch.as_tensor(row["position_ids"])
        return positions.shape == (len(row["input_ids"]),) and bool((positions[1:] == 0).any())

    def _add_masks(self, rows: list[Row]) -> None:
        """Mask the padding, and give a row the usual values for a per-token key that only other rows have."""
        keys = {key for row in rows for key in row}
        padded = len({len(row["input_ids"]) for row in rows}) > 1
        if any(self._is_packed(row) for row in rows):
            pass  # a mask would hide the packing from transformers, and a causal model never sees right padding
        elif "attention_mask" in self._named or (padded and self._takes_any):
            keys.add("attention_mask")
        elif padded and not self._causal:
            self.notes["padding"] = (
                f"Shorter examples are padded with token {self._pad_id}, and the model's forward has no attention_mask "
                "to hide that. Give it one, or pass examples of one length."
            )
        for row in rows:
            ids = torch.as_tensor(row["input_ids"]).long()
            usual = {
                "attention_mask": torch.ones_like(ids),
                "token_type_ids": torch.zeros_like(ids),
                "position_ids": torch.arange(len(ids)),
            }
            for key, value in usual.items():
                if key in keys:
                    row.setdefault(key, value)

    def _column(self, key: str, rows: list[Row]) -> Any:
        """Return one key's values as a tensor, padded on the right; or None, with a note, if they make none."""
        having = [row for row in rows if key in row]
        # transformers matches images to their placeholder tokens in order, so a row may have none.
        if len(having) < len(rows) and not (self._of_transformers and key.startswith("pixel_values")):
            self._leave_out(key, f"only {len(having)} of a batch's {len(rows)} examples have it. Give it to all")
            return None
        tensors = [tensor for row in having if (tensor := _tensor(row[key])) is not None]
        if len(tensors) < len(having):
            if key in self._named and not self._of_transformers and key != "labels":
                return [row[key] for row in having]
            self._leave_out(key, "its values are not numbers, or arrays of them")
            return None
        if key in ("input_ids", "labels"):
            tensors = [
                t.long() if t.dtype in (torch.int16, torch.int32, torch.uint16, torch.uint32) else t for t in tensors
            ]
        shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
        if len(shapes) == 1:
            return torch.stack(tensors)
        per_token = all("input_ids" in row and length(row[key]) == len(row["input_ids"]) for row in having)
        if (per_token or key in _TARGETS) and all(shapes) and len({shape[1:] for shape in shapes}) == 1:
            fill = IGNORED if key.endswith("labels") else self._pad_id if key.endswith("input_ids") else 0
            return pad_sequence(tensors, batch_first=True, padding_value=fill)
        self._leave_out(key, f"its shapes differ, as {shapes[0]} and {shapes[1]}. Pad it to one shape")
        return None


def _tensor(value: Any) -> torch.Tensor | None:
    try:
        if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) > 0:
            return torch.stack([torch.as_tensor(part) for part in value])
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return None
