"""Loads Granite's safetensors onto the ranks. Each process reads only its own ranks' experts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app
from granite_files import Config, read_json
from jax.typing import DTypeLike
from ranks import Ranks
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

Weights = dict[str, Any]


class _Tensors:
    """The tensors of one file, or of the several that an index lists."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        listed = read_json(index).get("weight_map", {}).values() if index.exists() else ()
        self._folder = folder
        self._files: dict[str, Any] = {}
        for name in sorted(set(listed)) or ["model.safetensors"]:
            try:
                file = safe_open(folder / name, framework="numpy")
            except (OSError, SafetensorError) as error:
                message = f"Cannot read {folder / name}: {error}. Download the model again."
                raise app.UsageError(message) from error
            self._files |= dict.fromkeys(file.keys(), file)

    def get(self, name: str, *shape: int) -> Any:
        """A tensor that is read when it is sliced."""
        tensor = self._files[name].get_slice(name) if name in self._files else None
        found = "no such tensor" if tensor is None else tuple(tensor.get_shape())
        if tensor is None or found != shape:
            raise app.UsageError(
                f"{self._folder}: expected {name} of shape {shape}, as config.json implies, found "
                f"{found}. Download the model again."
            )
        if tensor.get_dtype() not in ("F32", "BF16", "F16"):
            raise app.UsageError(
                f"{self._folder}: expected {name} in 16 or 32-bit floats, found "
                f"{tensor.get_dtype()}. Pass a model that is not quantised."
            )
        return tensor


def load(folder: Path, config: Config, ranks: Ranks, dtype: DTypeLike) -> Weights:
    """Matrices come out as [inputs, outputs], and each "moe" as the state of a `jax_ep.nn.MoE`."""
    tensors = _Tensors(folder)
    e, h, f = config.num_local_experts, config.hidden_size, config.intermediate_size
    kv = config.num_key_value_heads * config.head_size

    def whole(name: str, *shape: int, turn: bool = True) -> jax.Array:
        array = tensors.get(f"{name}.weight", *shape)[:]
        array = _aligned(array.T if turn else array, dtype)
        return jax.make_array_from_callback(array.shape, ranks.whole, lambda _: array)

    def experts(name: str, stored: tuple[int, int], shape: tuple[int, ...]) -> jax.Array:
        tensor = tensors.get(f"{name}.weight", e, *stored)
        rows = e + -e % ranks.group.size  # The layer pads the experts to a multiple of the ranks.
        read = _reader(tensor, e, rows, shape, dtype)
        return jax.make_array_from_callback((rows, *shape), ranks.split, read)

    def block(at: str) -> Weights:
        moe = f"{at}.block_sparse_moe"
        return {
            "attention_norm": whole(f"{at}.input_layernorm", h),
            "q": whole(f"{at}.self_attn.q_proj", h, h),
            "k": whole(f"{at}.self_attn.k_proj", kv, h),
            "v": whole(f"{at}.self_attn.v_proj", kv, h),
            "out": whole(f"{at}.self_attn.o_proj", h, h),
            "moe_norm": whole(f"{at}.post_attention_layernorm", h),
            "moe": {
                "router_kernel": whole(f"{moe}.router.layer", e, h),
                "experts": {
                    "w_in": experts(f"{moe}.input_linear", (2 * f, h), (h, 2, f)),
                    "w_out": experts(f"{moe}.output_linear", (h, f), (f, h)),
                },
            },
        }

    embedding = head = whole("model.embed_tokens", config.vocab_size, h, turn=False)
    if not config.tie_word_embeddings:
        head = whole("lm_head", config.vocab_size, h, turn=False)
    layers = range(config.num_hidden_layers)
    with tqdm(layers, "Loading", unit="layer", disable=jax.process_index() > 0) as bar:
        blocks = [block(f"model.layers.{i}") for i in bar]
    return {"embedding": embedding, "blocks": blocks, "norm": whole("model.norm", h), "head": head}


def _reader(
    tensor: Any, count: int, rows: int, shape: tuple[int, ...], dtype: DTypeLike
) -> Callable[[Any], np.ndarray]:
    def read(index: Any) -> np.ndarray:
        own = range(rows)[index[0]]
        out = _zeros((len(own), *shape), dtype)
        for row, expert in enumerate(range(own.start, min(own.stop, count))):
            out[row] = tensor[expert : expert + 1][0].T.reshape(shape)
        return out

    return read


def _aligned(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    out = _zeros(array.shape, dtype)
    out[...] = array
    return out


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Aligned to 64 bytes, which lets CPU devices share the array instead of each copying it."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
