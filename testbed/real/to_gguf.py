"""Converts a SmolLM2 checkpoint to the 8-bit GGUF file that llama.cpp serves.

llama.cpp's own converter needs PyTorch, which is many times the size of this model.

Usage: to_gguf.py CHECKPOINT_FOLDER OUTPUT_FILE
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Importing it lets NumPy read the checkpoint's bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Config = dict[str, Any]
ARCHITECTURE = gguf.MODEL_ARCH.LLAMA
QUANTISATION = gguf.GGMLQuantizationType.Q8_0


def describe_model(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, record in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        record(config[key])


def describe_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)


def pair_rotary_rows(matrix: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders each head's rows for llama.cpp, which rotates neighbours and not the two halves."""
    head, row = np.divmod(np.arange(len(matrix)), head_size)
    source: NDArray[np.intp] = head * head_size + row // 2 + row % 2 * (head_size // 2)
    return matrix[source]


def add_weights(writer: gguf.GGUFWriter, checkpoint: Path, config: Config) -> None:
    names = gguf.TensorNameMap(ARCHITECTURE, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in load_file(checkpoint / "model.safetensors").items():
        target = f"{names[name.removesuffix('.weight')]}.weight"
        weights = stored.astype(np.float32)
        if ".attn_q." in target or ".attn_k." in target:
            weights = pair_rotary_rows(weights, head_size)
        if weights.ndim == 1:
            writer.add_tensor(target, weights)
        else:
            writer.add_tensor(target, gguf.quantize(weights, QUANTISATION), raw_dtype=QUANTISATION)


def convert(checkpoint: Path, output: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    # An interrupted run must not leave a file that make takes for finished.
    partial = output.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    describe_model(writer, config)
    describe_tokenizer(writer, checkpoint)
    add_weights(writer, checkpoint, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(output)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
