"""SigLIP's tokenizer. open_clip's implementation needs transformers, which is large and slow to import."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from open_clip.tokenizer import get_clean_fn
from tokenizers import Tokenizer
from torch import Tensor

from nerp.backbones.loading import hub
from nerp.backbones.loading.transformers_config import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from nerp.backbones.spec import LOCAL_PREFIX, Backbone
from nerp.data.text_files import read_json


class SiglipTokenizer:
    def __init__(self, backbone: Backbone) -> None:
        text_config = backbone.config["text_cfg"]
        self.context_length = text_config["context_length"]
        self.clean_text = get_clean_fn(text_config["tokenizer_kwargs"]["clean"])

        tokenizer: Any = Tokenizer.from_file(str(_locate_file(backbone, TOKENIZER_FILE)))
        if hasattr(tokenizer, "compile"):
            self.encode_text = partial(tokenizer.compile().encode, padding=None, truncation=None)
        else:  # tokenizers 0.23, which transformers requires
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self.encode_text = tokenizer.encode
        pad_token = read_json(_locate_file(backbone, TOKENIZER_CONFIG_FILE))["pad_token"]
        (self.pad_token_id,) = self.encode_text(pad_token, add_special_tokens=False).ids

    def __call__(self, texts: Sequence[str], context_length: int | None = None) -> Tensor:
        """Return the token ids [len(`texts`), `context_length`]. Truncation keeps the end token."""
        context_length = context_length or self.context_length
        tokens = torch.full((len(texts), context_length), self.pad_token_id)
        # `encode_batch` starts threads, and then warns whenever the process forks to decode images.
        for row, text in enumerate(texts):
            token_ids = self.encode_text(self.clean_text(text)).ids
            if len(token_ids) > context_length:
                token_ids = token_ids[: context_length - 1] + token_ids[-1:]
            tokens[row, : len(token_ids)] = torch.tensor(token_ids)
        return tokens


def _locate_file(backbone: Backbone, file_name: str) -> Path:
    if backbone.name.startswith(LOCAL_PREFIX):  # as in open_clip, a local directory contains its tokenizer
        return Path(backbone.name.removeprefix(LOCAL_PREFIX), file_name)
    return hub.download_file(backbone.config["text_cfg"]["hf_tokenizer_name"], file_name)
