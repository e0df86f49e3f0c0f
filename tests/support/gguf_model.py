"""SmolLM2 as a GGUF file, for llama-server."""

import json
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]


def write_smollm(out):
    directory = Path(snapshot_download(SMOLLM, allow_patterns=FILES))
    config = json.loads((directory / "config.json").read_text())
    head_width = config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(out, "llama")
    for field, key in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
    }.items():
        getattr(writer, f"add_{field}")(config[key])
    writer.add_rope_dimension_count(head_width)
    _add_tokenizer(writer, directory)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(directory / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp pairs a head's rotary halves
            weight = weight.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return out


def _add_tokenizer(writer, directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    control = {added["id"] for added in tokenizer["added_tokens"] if added["special"]}
    by_id = sorted((token_id, text) for text, token_id in tokenizer["model"]["vocab"].items())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for _, text in by_id])
    writer.add_token_types([gguf.TokenType["CONTROL" if token_id in control else "NORMAL"] for token_id, _ in by_id])
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
