import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ep import QuantizedWeights, grouped_matmul
from tests.support.quantized import FORMATS, floats, random_weights


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_has_its_published_value(format):
    codes = np.arange(256, dtype=np.uint8).reshape(2, 2, 64)
    rng = np.random.default_rng(0)
    values, scales = {
        "fp8": (codes.view(jnp.float8_e4m3fn), np.float32([0.3, 7]).reshape(2, 1, 1)),
        "mxfp4": (codes, np.uint8([2, 100, 127, 252, 255, 9, 3, 130] * 2).reshape(2, 2, 4)),
        "int4": (codes, rng.normal(size=(2, 2, 4)).astype(jnp.bfloat16)),
    }[format]
    w = QuantizedWeights(values, scales, format)
    assert w.shape == (2, 64 if format == "fp8" else 128, 2)
    np.testing.assert_array_equal(w.dequantize(), floats(w))


@pytest.mark.parametrize("format, bound", [("fp8", 1 / 28), ("mxfp4", 1 / 5), ("int4", 1 / 14)])
def test_quantising_keeps_its_bound_and_a_fault_stays_in_its_block(format, bound):
    height, width = (128, 128) if format == "fp8" else (1, 32)
    rng = np.random.default_rng(0)
    w = rng.normal(size=(3, 160, 2, 130)).astype(np.float32)
    w *= np.float32([1e-20, 1, 1e20]).reshape(3, 1, 1, 1)
    w[0, :128, 0], w[1, 5, 0, 7], w[1, 0, 1, 0], w[2, 159, 1, 129] = 0, 1e4, np.nan, -np.inf
    quantized = QuantizedWeights.quantize(w, format, -3)
    back = np.asarray(quantized.dequantize())
    assert quantized.shape == w.shape and quantized.values.shape[:3] == (3, 2, 130)
    np.testing.assert_array_equal(back, floats(quantized))
    for e, i, part, j in np.ndindex(3, -(-160 // width), 2, -(-130 // height)):
        at = e, slice(i * width, (i + 1) * width), part, slice(j * height, (j + 1) * height)
        if np.isfinite(w[at]).all():
            assert np.abs(back[at] - w[at]).max() <= bound * 1.0001 * np.abs(w[at]).max()
        else:
            assert np.isnan(back[at]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_conversions_agree_outside_a_jit_and_inside_one_that_closes_over_them(format):
    w = jnp.asarray(np.random.default_rng(0).normal(size=(2, 32, 8)), jnp.float32)
    quantized = QuantizedWeights.quantize(w, format)
    inside, back = jax.jit(lambda: (QuantizedWeights.quantize(w, format), quantized.dequantize()))()
    mapped = jax.vmap(QuantizedWeights.dequantize)(quantized)
    for found in inside.dequantize(), back, mapped:
        np.testing.assert_allclose(found, floats(quantized), rtol=1e-6)


@pytest.mark.once
def test_mxfp4_rounds_ties_to_even():
    w = np.arange(-32, 32, dtype=np.float32).clip(-24, 24).reshape(64, 1) / 4
    back = QuantizedWeights.quantize(w, "mxfp4").dequantize()
    np.testing.assert_array_equal(back, w.astype(jnp.float4_e2m1fn).astype(np.float32))


@pytest.mark.once
def test_bad_weights_are_refused():
    w = np.ones((2, 32, 8), np.float32)
    with pytest.raises(ValueError, match=r'"fp8", "mxfp4" or "int4", found .nf4.'):
        QuantizedWeights.quantize(w, "nf4")
    with pytest.raises(ValueError, match=r"multiple of 32 .* found 20"):
        QuantizedWeights.quantize(w[:, :20], "int4")
    with pytest.raises(ValueError, match="axis=1"):
        QuantizedWeights.quantize(w, "int4", 1)
    with pytest.raises(TypeError, match="found float8_e4m3fn"):
        QuantizedWeights.quantize(w.astype(jnp.float8_e4m3fn), "fp8")
    good = QuantizedWeights(np.zeros((2, 8, 16), np.uint8), np.ones((2, 8, 1), np.float32), "int4")
    with pytest.raises(TypeError, match=r"found bfloat16 and bfloat16\. Leave"):
        jax.tree.map(lambda a: a.astype(jnp.bfloat16), good).dequantize()
    with pytest.raises(ValueError, match=r"scales of shape \(2, 8, 1\).* found \(2, 1, 8\)"):
        QuantizedWeights(good.values, good.scales.mT, "int4").dequantize()


def test_grouped_matmul_and_its_gradient_ignore_the_tail():
    w, sizes = random_weights((3, 64, 5), "int4"), np.array([2, 0, 3])
    rows, dy = (np.random.default_rng(0).standard_normal((7, n), "f4") for n in (64, 5))
    rows[5:] = dy[5:] = np.nan
    with jax.default_matmul_precision("float32"):
        y, pull = jax.vjp(jax.jit(lambda rows: grouped_matmul(rows, w, sizes)), rows)
    own = floats(w)[[0, 0, 2, 2, 2]]
    expected = np.einsum("na,nab->nb", rows[:5], own), np.einsum("nb,nab->na", dy[:5], own)
    for found, real in zip((y, *pull(dy)), expected, strict=True):
        np.testing.assert_allclose(found, np.pad(real, ((0, 2), (0, 0))), atol=1e-5)
