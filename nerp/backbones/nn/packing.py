"""Sequence packing: many prompts in one sequence, without padding to 77 tokens and with their prefix stored once.

Attention is causal, so a token depends only on the earlier tokens of its prompt. An attention mask preserves that.
A class then costs about four tokens. Layouts are computed on the CPU and reused, so a forward pass over them has
static shapes and never synchronizes with the device.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Tensor

from nerp.utils.arrays import Ints, split_into_batches

SEQUENCE_TOKENS = 192  # attention's cost grows with it, and the prefix is repeated less often
SEQUENCES_PER_PACK = {"cpu": 8, "cuda": 256}  # larger matrix products are more efficient
PREFIX = -1  # the prompt index of the tokens that all prompts share
PADDING = -2


@dataclass(frozen=True)
class Pack:
    """S sequences of T tokens. Each has the prefix, padding, its prompts' other tokens, and then their end tokens.

    The mask defines causality by `positions`, so this order is free. It lets the last block compute only a slice.
    """

    token_ids: Tensor  # [S, T]; the context's vectors have the ids -1, -2, ...
    prompt_indices: Tensor  # [S, T]
    positions: Tensor  # [S, T]: each token's position in its prompt
    tail_length: int  # the end tokens are among this many last tokens of each sequence
    end_indices: Tensor  # [prompts]: the index of each end token in the concatenated tails
    _position_selectors: dict[int, "Selector"] = field(default_factory=dict, init=False)
    _context_selectors: dict[int, "Selector"] = field(default_factory=dict, init=False)
    _extended_packs: dict[int, "Pack"] = field(default_factory=dict, init=False)

    @cached_property
    def attention_mask(self) -> Tensor:
        """[S, 1, T, T]: the keys that each query attends to."""
        key_prompts = self.prompt_indices[:, None, None, :]
        is_related = (key_prompts == self.prompt_indices[:, None, :, None]) | (key_prompts == PREFIX)
        return is_related & (self.positions[:, None, None, :] <= self.positions[:, None, :, None])

    def select_context(self, count: int) -> "Selector":
        """Return the selector that inserts a context of `count` vectors. A short prompt may not use them all."""
        if count not in self._context_selectors:
            self._context_selectors[count] = Selector(-1 - self.token_ids, count)
        return self._context_selectors[count]

    def select_positions(self, count: int) -> "Selector":
        """Return the selector that overwrites positions 1 to `count` of every prompt."""
        if count not in self._position_selectors:
            self._position_selectors[count] = Selector(self.positions - 1, count)
        return self._position_selectors[count]

    def insert_tokens(self, count: int) -> "Pack":
        """Return the pack with `count` prefix tokens inserted after the start token."""
        if count not in self._extended_packs:
            columns = (torch.arange(self.positions.shape[1] + count, device=self.positions.device) - count).clamp(min=0)
            positions = torch.where(self.positions > 0, self.positions + count, 0)[:, columns]
            positions[:, : 1 + count] = torch.arange(1 + count, device=positions.device)
            self._extended_packs[count] = replace(
                self,
                token_ids=self.token_ids[:, columns],
                prompt_indices=self.prompt_indices[:, columns],
                positions=positions,
            )
        return self._extended_packs[count]


class Selector:
    """Overwrites each token whose entry in `rows` [S, T] is in [0, `count`) with that one of `count` vectors."""

    def __init__(self, rows: Tensor, count: int) -> None:
        one_hot = rows[..., None] == torch.arange(count, device=rows.device)
        self.mask = one_hot.any(dim=-1, keepdim=True)
        self._one_hot = one_hot.float()  # indexing would have a nondeterministic backward pass

    def overwrite_tokens(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Overwrite tokens of `x` [..., S, T, W] with `vectors` [..., count, W]."""
        return torch.where(self.mask, self._one_hot @ vectors.unsqueeze(-3), x)


def pack_prompts(tokens: Tensor, context_positions: Tensor | None = None, *, share_prefix: bool = True) -> list[Pack]:
    """Pack the prompts `tokens` [C, L], in order. Without `share_prefix`, only the start token is shared."""
    token_ids = tokens.cpu().numpy().copy()
    end_positions = token_ids.argmax(axis=1)
    if context_positions is not None:
        context_ids = -1 - np.arange(context_positions.shape[1])
        np.put_along_axis(token_ids, context_positions.cpu().numpy(), context_ids, axis=1)
    is_common = (token_ids == token_ids[0]).all(axis=0)[: end_positions.min()]
    prefix_length = max(1, int(is_common.cumprod().sum())) if share_prefix else 1

    # Sequences of similar length need little padding.
    token_counts = (end_positions + 1 - prefix_length).cumsum()
    sequence_count = ceil(token_counts[-1] / SEQUENCE_TOKENS)
    sequence_indices = (token_counts - 1) * sequence_count // token_counts[-1]
    sequences = np.split(np.arange(len(token_ids)), np.flatnonzero(np.diff(sequence_indices)) + 1)
    batches = split_into_batches(sequences, SEQUENCES_PER_PACK[tokens.device.type])
    return [_build_pack(token_ids, end_positions, list(batch), prefix_length, tokens.device) for batch in batches]


def _build_pack(
    token_ids: Ints, end_positions: Ints, sequences: list[Ints], prefix_length: int, device: torch.device
) -> Pack:
    """Lay out `sequences`, each of which lists the indices of its prompts."""
    length = prefix_length + max((end_positions[prompts] + 1 - prefix_length).sum() for prompts in sequences)
    prompt_indices = np.full((len(sequences), length), PADDING)
    positions = np.zeros_like(prompt_indices)
    prompt_indices[:, :prefix_length] = PREFIX
    positions[:, :prefix_length] = np.arange(prefix_length)
    suffix_positions = np.arange(prefix_length, token_ids.shape[1])
    for index, prompts in enumerate(sequences):
        rows, columns = np.nonzero(suffix_positions < end_positions[prompts, None])
        start = length - len(rows) - len(prompts)
        prompt_indices[index, start:] = np.concatenate([prompts[rows], prompts])
        positions[index, start:] = np.concatenate([suffix_positions[columns], end_positions[prompts]])

    rows = prompt_indices.clip(min=0)
    tail_length = max(map(len, sequences))
    is_end = positions == end_positions[rows]
    return Pack(
        token_ids=torch.from_numpy(token_ids[rows, positions]).to(device),
        prompt_indices=torch.from_numpy(prompt_indices).to(device),
        positions=torch.from_numpy(positions).to(device),
        tail_length=tail_length,
        end_indices=torch.from_numpy(np.flatnonzero(is_end[:, -tail_length:])).to(device),
    )
