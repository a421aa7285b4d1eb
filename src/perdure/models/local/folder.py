"""The files of a model in the Hugging Face layout."""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from perdure.types.errors import ModelError

_REQUIRED = ("config.json", "tokenizer.json", "tokenizer_config.json")
_INDEX = "model.safetensors.index.json"
_OPTIONAL = ("generation_config.json", "chat_template.jinja", "chat_template.json", _INDEX)
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_GGUF = "is in GGUF format, and local: reads safetensors. Name the original model, or serve this one with Ollama."


def needed_files(name: str, present: Iterable[str]) -> tuple[list[str], list[str]]:
    """Of the files that a model has, its settings and its weights. Refuses a model that lacks either."""
    files = sorted(present)
    weights = [file for file in files if any(fnmatch(file, pattern) for pattern in _WEIGHTS)]
    if not weights and any(file.endswith(".gguf") for file in files):
        raise ModelError(f"{name} {_GGUF}")
    if absent := [file for file in _REQUIRED if file not in files] + ["model.safetensors"] * (not weights):
        raise ModelError(f"{name} is not a chat model that local: can run: it has no {', '.join(absent)}.")
    return [file for file in files if file in _REQUIRED + _OPTIONAL], weights


def check_folder(name: str, folder: Path) -> tuple[list[Path], list[Path]]:
    """The settings and weights in a folder, which must be whole."""
    if not folder.is_dir():
        if not folder.exists():
            raise ModelError(f"There is no model folder at {name}.")
        raise ModelError(f"{name} {_GGUF}" if folder.suffix == ".gguf" else f"{name} is a file. Name its folder.")
    settings, weights = needed_files(name, (path.name for path in folder.iterdir() if path.is_file()))
    if absent := set(read_json(folder / _INDEX).get("weight_map", {}).values()) - set(weights):
        raise ModelError(f"{name} is incomplete: it has no {min(absent)}.")
    return [folder / file for file in settings], [folder / file for file in weights]


def read_json(path: Path) -> dict[str, Any]:
    """A settings file's object; empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return value


def configured_window(folder: Path) -> int | None:
    window = read_json(folder / "config.json").get("max_position_embeddings")
    return window if isinstance(window, int) else None


def attention_bytes(folder: Path) -> int:
    """What a model keeps for each token that it has read: a key and a value for each head, in 16-bit numbers."""
    config = read_json(folder / "config.json")
    try:
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        return int(4 * config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * width)
    except (KeyError, TypeError, ZeroDivisionError):
        return 200_000  # the default model's


def show_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e6 else "under 1 MB"
