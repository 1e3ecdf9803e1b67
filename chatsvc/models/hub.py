"""Finds the files of a model on the Hugging Face hub, or in a folder of the same layout."""

import json
from pathlib import Path
from typing import Any

from chatsvc.domain.errors import SetupError
from chatsvc.prompts.templates import JinjaTemplate

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "*config.json"]


def hub_folder(source: str, patterns: list[str], needed: str) -> Path:
    """The folder that holds the files of `source`. They are downloaded unless the cache has those matching `needed`."""
    if (folder := Path(source).expanduser()).is_dir():
        if not any(folder.glob(needed)):
            raise SetupError(f"The folder {folder} has no {needed}.")
        return folder
    # Imported here because it is slow and large, and most deployments never use it.
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(source, "tokenizer.json")
        folder = Path(cached).parent if isinstance(cached, str) else folder
        if not isinstance(cached, str) or not _is_complete(folder, needed):
            folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"'{source}' is not a folder and could not be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name; HF_TOKEN opens a gated repository, and HF_ENDPOINT names a mirror."
        ) from None
    if not any(folder.glob(needed)):
        raise SetupError(f"The hub repository {source} has no {needed}.")
    return folder


def _is_complete(folder: Path, needed: str) -> bool:
    """Whether a cached download is complete. An interrupted one leaves some files and not others."""
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    has_all_weights = "safetensors" not in needed or all((folder / shard).exists() for shard in shards)
    return any(folder.glob(needed)) and (folder / "tokenizer_config.json").exists() and has_all_weights


def tokenizer_folder(source: str) -> Path:
    """The folder that holds the tokenizer and the chat template of `source`."""
    return hub_folder(source, TOKENIZER_FILES, "tokenizer*.json")


def read_json(file: Path) -> dict[str, Any]:
    """Read an optional file that holds a JSON object. A missing file gives an empty one."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise SetupError(f"{file} is not a JSON object: {error}") from None


def own_template(source: str) -> JinjaTemplate | None:
    """The chat template that comes with a model, if it has one. Its end tokens become its stop strings."""
    folder = tokenizer_folder(source)
    config = read_json(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    jinja = file.read_text(encoding="utf-8-sig") if file.exists() else config.get("chat_template")
    if isinstance(jinja, list):
        jinja = next((entry["template"] for entry in jinja if entry["name"] == "default"), None)
    if not jinja:
        return None
    bos, eos = (_token_text(config.get(key)) for key in ("bos_token", "eos_token"))
    draft = JinjaTemplate(name=f"hf:{source}", stop=(), source=jinja, bos_token=bos, eos_token=eos)
    # The tags between a reply and the next message end a reply too; they are not always the tokenizer's `eos_token`.
    ends = sorted((tag for tag in draft.tags if tag in draft.after_reply), key=draft.after_reply.index)
    stop = tuple(dict.fromkeys(filter(None, [*ends, eos])))
    return JinjaTemplate(name=draft.name, stop=stop, source=jinja, bos_token=bos, eos_token=eos)


def _token_text(entry: Any) -> str:
    return str(entry["content"] if isinstance(entry, dict) else entry or "")
