"""Measure a chat model on this rank's part of the held-out conversations."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from .chat_format import reference, render, render_prompt
from .data import Chat
from .max_probability import special_tokens

DECODERS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50},
}
TOKENS_A_BATCH = 2048


class HeldOut:
    """Score and answer the held-out conversations, which the ranks share out."""

    def __init__(
        self,
        chats: list[Chat],
        tokenizer: Any,
        end_token: str,
        chat_ids: tuple[int, ...],
        device: Any,
        data_ids: Iterable[int] = (),
    ) -> None:
        self._chats, self._tokenizer, self._device = chats, tokenizer, device
        self._end_token, self._data_ids = end_token, set(data_ids)
        self._end = tokenizer.convert_tokens_to_ids(end_token)
        self._chat_ids = torch.tensor([*chat_ids, self._end], device=device)
        self._ids = [self._encode(render(tokenizer, chat)) for chat in chats]
        self.prompts = [self._encode(render_prompt(tokenizer, chat)) for chat in chats]
        if not all(self._end in ids[1:] for ids in self._ids):
            raise ValueError(f"The chat template does not end answers with {end_token}.")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _batches(self, longest: int) -> list[list[int]]:
        """Return the indices of this rank's conversations. Every rank gets as many batches, if need be empty ones."""
        size, world = max(1, TOKENS_A_BATCH // longest), dist.get_world_size()
        mine = range(len(self._chats))[dist.get_rank() :: world]
        return [list(mine[start : start + size]) for start in range(0, math.ceil(len(self._chats) / world), size)]

    def _padded(self, rows: list[list[int]], side: str) -> dict[str, torch.Tensor]:
        """Return a batch that is padded with masked end tokens, since a base model may have no padding token."""
        ids = [torch.tensor(row, device=self._device) for row in rows]
        masks = [torch.ones_like(row) for row in ids]
        return {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=self._end, padding_side=side),
            "attention_mask": pad_sequence(masks, batch_first=True, padding_value=0, padding_side=side),
        }

    @torch.no_grad()
    def score(self, model: Any) -> dict[str, float]:
        """Return the mean losses over whole conversations, and the last end token's mean probability."""
        training, sums = model.training, torch.zeros(5, dtype=torch.float64)
        model.eval()
        for indices in self._batches(max(map(len, self._ids))):
            # An empty batch still runs the model, to join stage 3's gathers.
            batch = self._padded([self._ids[i] for i in indices or [0]], "right")
            for i, logits, ids in zip(
                indices, model(**batch, use_cache=False).logits, batch["input_ids"], strict=False
            ):
                targets = ids[1 : len(self._ids[i])]
                losses = torch.nn.functional.cross_entropy(logits[: len(targets)].float(), targets, reduction="none")
                is_chat, p_end = torch.isin(targets, self._chat_ids), (-losses[targets == self._end][-1]).exp()
                sums += torch.stack(
                    [losses[is_chat].sum(), is_chat.sum(), losses[~is_chat].sum(), (~is_chat).sum(), p_end]
                ).cpu()
        model.train(training)
        dist.all_reduce(sums)
        chat, chat_count, text, text_count, p_end = sums.tolist()
        return {
            "loss": (chat + text) / (chat_count + text_count),
            "chat_loss": chat / chat_count,
            "text_loss": text / text_count,
            "p_end": p_end / len(self._chats),
        }

    def generate(self, model: Any, max_new_tokens: int, twins: list[int], seed: int) -> list[dict[str, Any]]:
        """Answer each prompt with each decoder. The model must be whole, since ranks finish at different times."""
        from transformers import GenerationConfig

        prompts = self.prompts
        strays, rows = {*special_tokens(self._tokenizer), *twins}, []
        # Only the end token stops it, and a model's own generation settings stay out of the comparison.
        model.get_base_model().generation_config = GenerationConfig(eos_token_id=self._end, pad_token_id=self._end)
        model.eval()
        for decoder, options in DECODERS.items():
            for indices in filter(None, self._batches(max(map(len, prompts)) + max_new_tokens)):
                torch.manual_seed(seed * len(prompts) + indices[0])
                batch = self._padded([prompts[i] for i in indices], "left")
                output = model.generate(
                    **batch, **options, max_new_tokens=max_new_tokens, use_cache=True, synced_gpus=False
                )
                for i, ids in zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                    rows.append({"decoder": decoder, "example": i, **self.judge(self._chats[i], ids, strays)})
        return rows

    def judge(self, chat: Chat, ids: list[int], strays: set[int]) -> dict[str, Any]:
        """Return an answer's row. It is clean if it has the end token, and no stray or unknown id before that."""
        stopped, known = self._end in ids, len(self._tokenizer)
        ids = ids[: ids.index(self._end)] if stopped else ids
        expected = reference(self._tokenizer, chat, self._end_token)
        expected_ids = self._encode(expected)
        strays = strays - set(expected_ids) - self._data_ids  # reasoning and tool calls have tokens of their own
        # The overrun starts at the first stray token; failing that, where the reference answer had ended.
        fallback = len(ids) if stopped else len(expected_ids)
        cut = next((at for at, token in enumerate(ids) if token in strays or token >= known), fallback)
        return {
            "prompt": chat.messages[-2].get("content") or "",
            "reference": expected,
            "answer": self._decode(ids[:cut]),
            "overrun": self._decode(ids[cut:]),
            "stopped": stopped,
            "clean": stopped and cut == len(ids),
            "length": len(ids),
            "unknown_ids": sum(token >= known for token in ids),
        }

    def _decode(self, ids: list[int]) -> str:
        for at, token in enumerate(ids):
            if token >= len(self._tokenizer):
                return f"{self._tokenizer.decode(ids[:at])}<id {token}>{self._decode(ids[at + 1 :])}"
        return self._tokenizer.decode(ids)
