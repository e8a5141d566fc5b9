"""Finds a Granite MoE model, in a folder or on the hub, and reads its settings and tokenizer."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from absl import app
from tokenizers import Tokenizer

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_SUPPORTED = {"model_type": "granitemoe", "hidden_act": "silu", "attention_bias": False}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields have the names of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    max_position_embeddings: int
    rope_theta: float
    rms_norm_eps: float
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    tie_word_embeddings: bool = False
    eos_token_id: tuple[int, ...] = ()

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def locate(model: str, *patterns: str) -> Path:
    """The model's folder. For a name on the hub, downloads the matching files first."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) or path.parent.is_dir():
        raise app.UsageError(
            f"--model: there is no folder {model!r}. Pass a folder with config.json, "
            f"tokenizer.json and safetensors weights, or a name on the hub such as {DEFAULT_MODEL}."
        )
    import huggingface_hub  # A folder needs neither it nor the time to import it.

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors, and its HTTP client's, have no common base.
        reason = str(error).strip().partition("\n")[0]
        raise app.UsageError(
            f"--model: {model!r} is not a folder, and the hub did not serve it ({reason}). "
            "Check the name and the connection, or pass a folder."
        ) from error


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    stored = read_json(path)
    stored.setdefault("model_type", None)
    for name, wanted in _SUPPORTED.items():
        if stored.get(name, wanted) != wanted:
            raise app.UsageError(
                f"{path}: expected {name} {wanted!r}, found {stored[name]!r}. This example runs "
                f"Granite MoE models, such as {DEFAULT_MODEL}."
            )
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise app.UsageError(f"{path}: expected plain rotary positions, found {kind!r} scaling.")
    stored |= rope
    if (generation := folder / "generation_config.json").exists():
        stored["eos_token_id"] = read_json(generation).get(
            "eos_token_id", stored.get("eos_token_id")
        )
    ends = stored.get("eos_token_id")
    stored["eos_token_id"] = (ends,) if isinstance(ends, int) else tuple(ends or ())

    fields = dataclasses.fields(Config)
    for field in fields:
        value: Any = stored.get(field.name)
        kinds = int, field.type
        if field.default is dataclasses.MISSING and not (type(value) in kinds and value > 0):
            raise app.UsageError(
                f"{path}: expected {field.name} to be a positive number, found {value!r}. "
                "Download the model again."
            )
    return Config(**{field.name: stored[field.name] for field in fields if field.name in stored})


def read_tokenizer(folder: Path) -> Any:
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing narrower.
        raise app.UsageError(f"Cannot read {path}: {error}. Download the model again.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise app.UsageError(f"Cannot read {path}: {reason}. Pass a model's folder.") from error
    if not isinstance(stored, dict):
        raise app.UsageError(f"{path}: expected a JSON object. Download the model again.")
    return stored
