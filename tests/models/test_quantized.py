"""Random codes and scales, against each format's definition applied one element at a time."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_ep import models
from jax_ep.models import _host
from tests.models import helpers
from tests.models.helpers import group

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FP8 = {"quant_method": "fp8", "weight_block_size": [3, 20]}  # It divides neither size.
INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
INT4["config_groups"] = {"all": {"weights": {"num_bits": 4, "group_size": 16}}}
H, F = 32, 64


def fp8(rng, name, shape):
    values = rng.normal(size=shape).astype(jnp.float8_e4m3fn)
    scales = rng.uniform(size=(-(-shape[0] // 3), -(-shape[1] // 20))).astype(np.float32)
    plain = [np.float32(values[i, j]) * scales[i // 3, j // 20] for i, j in np.ndindex(shape)]
    return {name: values, f"{name}_scale_inv": scales}, np.reshape(plain, shape)


def int4(rng, name, shape):
    codes = rng.integers(16, size=shape)
    scales = rng.uniform(size=(shape[0], shape[1] // 16)).astype(jnp.bfloat16)
    words = sum(codes[:, k::8] << 4 * k for k in range(8)).astype(np.uint32).view(np.int32)
    plain = [(codes[i, j] - 8) * float(scales[i, j // 16]) for i, j in np.ndindex(shape)]
    tensors = {"packed": words, "scale": scales, "shape": np.array(shape)}
    return {f"{name}_{part}": t for part, t in tensors.items()}, np.reshape(plain, shape)


def e2m1(rng, shape):
    codes = rng.integers(16, size=shape).astype(np.uint8)
    scales = rng.integers(120, 130, (*shape[:-1], shape[-1] // 32)).astype(np.uint8)
    plain = np.where(codes & 8, -1, 1) * np.take(E2M1, codes & 7)
    plain *= 2 ** (scales[..., np.arange(shape[-1]) // 32] - 127.0)
    return codes[..., ::2] + 16 * codes[..., 1::2], scales, plain


def mxfp4(rng, name, shape):
    packed, scales, plain = e2m1(rng, (shape[0], shape[2], shape[1]))
    return {f"{name}_blocks": packed.reshape(*scales.shape, 16), f"{name}_scales": scales}, plain.mT


def deepseek_fp4(rng, name, shape):
    packed, scales, plain = e2m1(rng, shape)
    scale_name = name.replace(".weight", ".scale")
    return {name: packed.view(np.int8), scale_name: scales.view(jnp.float8_e8m0fnu)}, plain


def quantized(tmp_path, family, scheme, encode):
    """Layer 1's block, widened to hold groups of 32, and what its tensors stand for."""
    width = "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"
    folder = helpers.copy(family, tmp_path, hidden_size=H, quantization_config=scheme, **{width: F})
    wider = {16: H, 4: F, 6: F, 12: 2 * F, 8: 8}
    rng, tensors, plain = np.random.default_rng(0), {}, {}
    for name, old in helpers.stored(folder).items():
        if ".1.mlp." in name or ".1.ffn." in name:
            shape = tuple(wider[size] for size in old.shape)
            plain[name] = rng.normal(size=shape).astype(old.dtype)
            parts = {name: plain[name]}
            if ".experts." in name and "bias" not in name:
                parts, values = encode(rng, name, shape)
                plain[name] = values.astype(np.float32)
            tensors |= parts
    helpers.rewrite(folder, tensors)
    return folder, plain


@pytest.mark.parametrize(
    ("family", "scheme", "encode"),
    [
        ("glm4_moe", FP8, fp8),
        ("glm4_moe", INT4, int4),
        ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
        ("deepseek_v4", FP8, deepseek_fp4),
    ],
)
def test_formats(family, scheme, encode, tmp_path, monkeypatch):
    monkeypatch.setattr(_host, "_BLOCK_ELEMENTS", 500)
    folder, plain = quantized(tmp_path, family, scheme, encode)
    with pytest.raises(ValueError, match="quantised. Pass param_dtype"):  # noqa: RUF043
        models.load_layer(folder, 1, group=group())
    layer = models.load_layer(folder, 1, group=group(), param_dtype=jnp.float32)
    helpers.assert_same(plain, models.export_layer(layer))

    models.save_checkpoint(folder, tmp_path / "saved", [])
    assert "quantization_config" not in models.Checkpoint(tmp_path / "saved").config
    helpers.assert_same(helpers.stored(tmp_path / "saved"), plain)


def test_scales_that_the_config_does_not_imply(tmp_path):
    folder, _ = quantized(tmp_path, "glm4_moe", FP8, fp8)
    for scheme, cause in [
        ({"quant_method": "fp8"}, r"scale_inv of shape \(1, 1\)"),
        (..., "weight_scale_inv too"),
        (FP8 | {"activation_scheme": "static"}, "found 'static'"),
        (INT4 | {"config_groups": {"all": {"weights": {"num_bits": 8}}}}, "num_bits to be 4"),
    ]:
        helpers.edit(folder / "config.json", quantization_config=scheme)
        with pytest.raises(ValueError, match=cause):
            models.load_layer(folder, 1, group=group(), param_dtype=jnp.float32)
