"""Turns a model from the hub into CTranslate2's int8 format, once, without PyTorch."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16)
import numpy as np
from ctranslate2 import specs
from safetensors.numpy import load_file

from chatsvc.domain.errors import SetupError
from chatsvc.domain.text import digest
from chatsvc.models.hub import TOKENIZER_FILES, hub_folder, read_json
from chatsvc.models.tokenizers import HubTokenizer

POOLING_FILE = "1_Pooling/config.json"  # of an embedding model


def converted_model(source: str, tokenizer: HubTokenizer, data_dir: Path) -> Path:
    """The folder of a converted Llama-architecture model."""
    return converted(source, data_dir, lambda folder: _llama_spec(source, folder, tokenizer))


def converted(source: str, data_dir: Path, describe: Callable[[Path], Any]) -> Path:
    """The folder of a converted model. At its first use it is downloaded, and `describe` builds it from its files."""
    target = data_dir / "models" / f"{Path(source).name}-{digest(source)[:8]}"
    if target.is_dir():
        return target
    print(f"Preparing {source}. This happens once.", file=sys.stderr)
    wanted = [*TOKENIZER_FILES, POOLING_FILE, "*.safetensors", "*.safetensors.index.json"]
    folder = hub_folder(source, wanted, "*.safetensors")
    spec = describe(folder)
    spec.validate()
    spec.optimize(quantization="int8")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all, even if another process is doing the same.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        spec.save(str(draft))
        with suppress(OSError):
            draft.rename(target)
    return target


def load_weights(folder: Path) -> dict[str, Any]:
    """A model's tensors, by name."""
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def vocabulary(tokenizer: HubTokenizer, size: int) -> list[str]:
    """A name for each row of a model's table of tokens, which may have more rows than the tokenizer has tokens."""
    return [tokenizer.compiled.id_to_token(index) or f"<unused{index}>" for index in range(size)]


def _llama_spec(source: str, folder: Path, tokenizer: HubTokenizer) -> Any:
    config = read_json(folder / "config.json")
    if config.get("model_type") != "llama" or config.get("rope_scaling") or config.get("attention_bias"):
        raise SetupError(
            f"The embedded back end runs plain Llama-architecture models, and {source} is not one. "
            "Run it on a model server and set base_url."
        )
    heads = config["num_attention_heads"]
    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        heads,
        num_heads_kv=config.get("num_key_value_heads", heads),
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config.get("rope_theta", 10_000),
    )
    _fill(spec.decoder, load_weights(folder))
    spec.register_vocabulary(vocabulary(tokenizer, config["vocab_size"]))
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    # CTranslate2 requires these three. They go unused, as prompts have their own start token and requests their ends.
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = tokenizer.control_tokens[0]
    return spec


def _fill(decoder: Any, tensors: Mapping[str, Any]) -> None:
    def weight(*names: str) -> Any:
        return np.concatenate([tensors[f"{name}.weight"] for name in names]).astype(np.float32)

    decoder.scale_embeddings = False
    decoder.embeddings.weight = weight("model.embed_tokens")
    decoder.projection.weight = weight("lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")
    decoder.layer_norm.gamma = weight("model.norm")
    for index, layer in enumerate(decoder.layer):
        at = f"model.layers.{index}"
        layer.self_attention.layer_norm.gamma = weight(f"{at}.input_layernorm")
        layer.self_attention.linear[0].weight = weight(*(f"{at}.self_attn.{part}_proj" for part in "qkv"))
        layer.self_attention.linear[1].weight = weight(f"{at}.self_attn.o_proj")
        layer.ffn.layer_norm.gamma = weight(f"{at}.post_attention_layernorm")
        layer.ffn.linear_0.weight = weight(f"{at}.mlp.gate_proj")
        layer.ffn.linear_0_noact.weight = weight(f"{at}.mlp.up_proj")
        layer.ffn.linear_1.weight = weight(f"{at}.mlp.down_proj")
