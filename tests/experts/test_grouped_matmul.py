"""`grouped_matmul` against one dense product per group."""

import doctest
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_ep._experts import matmul as _grouped_matmul
from tests.support.matmul_oracle import groups, oracle

SIZES = np.array([3, 0, 21, 1], np.int32)
REAL = int(SIZES.sum())
ROWS = 30


def grouped_matmul(*args, **kwargs):
    # By default GPUs round float32 operands to TF32.
    return _grouped_matmul.grouped_matmul(*args, precision="highest", **kwargs)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def dense(rows, w, sizes):
    """A differentiable reference, which gives each row its own copy of a matrix."""
    expert = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1)
    matrices = jnp.asarray(w).at[expert].get(mode="fill", fill_value=0)
    return jnp.einsum("na,nab->nb", rows, matrices, precision="highest")


def value_and_vjp(rows, w, sizes, ct, **options):
    out, vjp = jax.vjp(lambda rows, w: grouped_matmul(rows, w, sizes, **options), rows, w)
    return out, *vjp(ct)


def assert_close(found, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def operands():
    return normal(0, ROWS, 5), normal(1, len(SIZES), 5, 7), normal(2, ROWS, 7)


@pytest.mark.gpu
class ValuesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("with_tail", 30, 5, 7, [3, 0, 21, 1]),
        ("full", 70, 3, 2, [33, 37]),
        ("around_tile_edges", 2100, 4, 3, [255, 257, 0, 256, 1, 1330]),
        ("many_experts", 100, 2, 3, [1, 0, 2] * 33),
        ("all_empty", 9, 2, 3, [0, 0]),
        ("one_of_each", 1, 1, 1, [1]),
        ("no_rows", 0, 2, 3, [0, 0]),
        ("no_experts", 4, 2, 3, []),
        ("no_inputs", 4, 0, 3, [1, 2]),
        ("no_outputs", 4, 2, 0, [1, 2]),
    )
    def test_result_and_gradients(self, n, a, b, sizes):
        sizes = np.array(sizes, np.int32)
        rows, w, ct = normal(0, n, a), normal(1, len(sizes), a, b), normal(2, n, b)
        assert_close(jax.jit(value_and_vjp)(rows, w, sizes, ct), oracle(rows, w, sizes, ct))

    def test_eager(self):
        rows, w, ct = operands()
        assert_close(value_and_vjp(rows, w, SIZES, ct), oracle(rows, w, SIZES, ct))
        with jax.disable_jit():
            assert_close(value_and_vjp(rows, w, SIZES, ct), oracle(rows, w, SIZES, ct))

    def test_docstring_example(self):
        self.assertEqual(tuple(doctest.testmod(_grouped_matmul)), (0, 3))

    @parameterized.parameters(
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("float16", "float16", None, "float16"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("bfloat16", "float32", None, "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
    )
    def test_dtypes(self, rows_dtype, w_dtype, preferred, out_dtype):
        dtypes = (rows_dtype, w_dtype, out_dtype)
        rows, w, ct = map(jnp.asarray, operands(), dtypes)
        found = value_and_vjp(rows, w, SIZES, ct, preferred_element_type=preferred)
        self.assertEqual([x.dtype.name for x in found], [out_dtype, rows_dtype, w_dtype])
        assert_close(found, oracle(rows, w, SIZES, ct), 2**-8)

    def test_float64(self):
        rows, w, ct = (x.astype(np.float64) for x in operands())
        with jax.enable_x64():
            found = value_and_vjp(rows, w, SIZES.astype(np.int64), ct)
        assert_close(found, oracle(rows, w, SIZES, ct), 1e-12)

    def test_accumulates_in_float32(self):
        # In bfloat16 each 1 would vanish against the 256, within a tile or between tiles.
        column = jnp.zeros((2048, 1), jnp.bfloat16).at[::256].set(1).at[0].set(256)
        ones = jnp.ones_like(column)
        out = grouped_matmul(column.T, ones[None], np.array([1]))
        d_w = value_and_vjp(column, ones[None, :1], np.array([2048]), ones)[2]
        self.assertEqual((out.item(), d_w.item()), (264, 264))

    @parameterized.parameters("int8", "uint8", "uint32")
    def test_size_dtypes(self, dtype):
        rows, w, sizes = normal(0, 400, 2), normal(1, 3, 2, 2), np.array([127, 127, 127])
        assert_close(grouped_matmul(rows, w, sizes.astype(dtype)), dense(rows, w, sizes))

    def test_sizes_are_clipped_to_the_rows(self):
        rows, w, ct = operands()
        found = value_and_vjp(rows, w, np.array([-4, 20, 2**31 - 1, 5], np.int32), ct)
        assert_close(found, oracle(rows, w, [0, 20, 10, 0], ct))


class NanTest(parameterized.TestCase):
    def test_tail_is_ignored(self):
        rows, w, ct = operands()
        rows[REAL:] = ct[REAL:] = np.nan
        found = value_and_vjp(rows, w, SIZES, ct)
        assert_close(found, oracle(rows, w, SIZES, ct))
        for zero in (found[0][REAL:], found[1][REAL:], found[2][SIZES == 0]):
            np.testing.assert_array_equal(zero, 0)

    @parameterized.parameters(range(len(SIZES)))
    def test_nan_stays_with_its_expert(self, expert):
        rows, w, ct = operands()
        group = groups(SIZES)[expert]
        rows[group] = ct[group] = w[expert] = np.nan
        assert_close(value_and_vjp(rows, w, SIZES, ct), oracle(rows, w, SIZES, ct))

    def test_unspecified_tail_is_poisoned_in_test_mode(self):
        rows, w, ct = operands()
        rows[REAL:] = ct[REAL:] = np.nan
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_EP_NAN_TAIL", "1")
            found = value_and_vjp(rows, w, SIZES, ct, zero_tail=False)
        expected = oracle(rows, w, SIZES, ct)
        expected[0][REAL:] = np.nan
        assert_close(found, expected)


def loss(matmul):
    return lambda rows, w, sizes: jnp.sin(matmul(rows, w, sizes)).sum()


class TransformationsTest(parameterized.TestCase):
    def assert_like_dense(self, program, *args):
        assert_close(jax.jit(program(grouped_matmul))(*args), jax.jit(program(dense))(*args))

    def test_jvp(self):
        tangents = normal(3, ROWS, 5), normal(4, len(SIZES), 5, 7)
        self.assert_like_dense(
            lambda f: lambda *primals: jax.jvp(lambda *a: f(*a, SIZES), primals, tangents),
            *operands()[:2],
        )

    def test_linear_transpose(self):
        rows, w, ct = operands()
        (d_rows,) = jax.linear_transpose(lambda x: grouped_matmul(x, w, SIZES), rows)(ct)
        (d_w,) = jax.linear_transpose(lambda x: grouped_matmul(rows, x, SIZES), w)(ct)
        assert_close((d_rows, d_w), oracle(rows, w, SIZES, ct)[1:])

    def test_hessian(self):
        self.assert_like_dense(lambda f: jax.hessian(loss(f), (0, 1)), *operands()[:2], SIZES)

    @parameterized.parameters(2, 3)
    def test_repeated_reverse_mode_ignores_the_tail(self, order):
        def derivative(matmul, rows, w):
            def gradient_norm(f):
                return lambda *a: sum(jnp.sin(g / 8).sum() for g in jax.grad(f, (0, 1))(*a))

            f = loss(matmul)
            for _ in range(order - 1):
                f = gradient_norm(f)
            return jax.jit(jax.grad(f, (0, 1)))(rows, w, SIZES)

        rows, w, _ = operands()
        poisoned = np.where(np.arange(ROWS)[:, None] < REAL, rows, np.nan)
        assert_close(derivative(grouped_matmul, poisoned, w), derivative(dense, rows, w))

    @parameterized.parameters(
        [{"axes": axes} for axes in itertools.product((0, None), repeat=3) if 0 in axes]
        + [{"axes": (1, 3, 1)}]
    )
    def test_vmap(self, axes):
        stacks = (
            normal(0, 3, ROWS, 5),
            normal(1, 3, 4, 5, 7),
            np.stack([SIZES, SIZES[::-1], [0] * 4]),
        )
        args = [
            x[0] if a is None else np.moveaxis(x, 0, a) for x, a in zip(stacks, axes, strict=True)
        ]
        self.assert_like_dense(
            lambda f: jax.value_and_grad(loss(jax.vmap(f, axes, axis_name="ep")), (0, 1)), *args
        )

    def test_nested_vmap_of_grad(self):
        self.assert_like_dense(
            lambda f: jax.vmap(jax.vmap(jax.grad(loss(f), (0, 1)), (0, None, 0)), (None, 0, None)),
            normal(0, 2, ROWS, 5),
            normal(1, 3, 4, 5, 7),
            np.stack([SIZES, SIZES[::-1]]),
        )

    def test_scan_over_remat(self):
        def stack(f):
            def run(rows, ws, sizes):
                layer = jax.checkpoint(lambda x, w: (jnp.tanh(f(x, w, sizes)), None))
                return jax.lax.scan(layer, rows, ws)[0]

            return jax.value_and_grad(loss(run), (0, 1))

        self.assert_like_dense(stack, normal(0, ROWS, 5), normal(1, 3, 4, 5, 5), SIZES)

    @parameterized.named_parameters(
        ("all_sharded", P(("dp", "ep")), P(("dp", "ep")), P(("dp", "ep")), True),
        ("w_replicated_over_dp", P(("dp", "ep")), P("ep"), P(("dp", "ep")), True),
        ("only_rows_vary", P(("dp", "ep")), P(), P(), True),
        ("only_sizes_vary", P(), P(), P(("dp", "ep")), True),
        ("unchecked", P(("dp", "ep")), P("ep"), P(("dp", "ep")), False),
    )
    def test_shard_map(self, rows_spec, w_spec, sizes_spec, check_vma):
        mesh = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("dp", "ep"))
        shards = {P(): 1, P("ep"): 2, P(("dp", "ep")): 4}
        sharded = jax.shard_map(
            mesh=mesh,
            in_specs=(rows_spec, w_spec, sizes_spec),
            out_specs=P(("dp", "ep")),
            check_vma=check_vma,
        )
        self.assert_like_dense(
            lambda f: jax.value_and_grad(loss(sharded(f)), (0, 1)),
            normal(0, shards[rows_spec] * ROWS, 5),
            normal(1, shards[w_spec] * 4, 5, 7),
            np.concatenate([np.roll(SIZES, i) for i in range(shards[sizes_spec])]),
        )

    def test_eager_shard_map_on_explicit_axes(self):
        mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])
        rows, w = normal(0, 2, ROWS, 5), normal(1, 2, 4, 5, 7)
        args = rows, w, np.stack([SIZES, SIZES[::-1]])
        flat = [x.reshape(-1, *x.shape[2:]) for x in args]
        with jax.set_mesh(mesh):
            out = jax.shard_map(grouped_matmul, out_specs=P("ep"))(*jax.device_put(flat, P("ep")))
        assert_close(np.reshape(np.asarray(out), (2, ROWS, 7)), jax.vmap(dense)(*args))

    def test_follows_the_default_precision(self):
        def product(rows, w):
            with jax.default_matmul_precision("highest"):
                return _grouped_matmul.grouped_matmul(rows, w, SIZES)

        traced = jax.jit(product).trace(*operands()[:2])
        self.assertIn("HIGHEST", traced.lower(lowering_platforms=("cpu",)).as_text())


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"rows": np.ones((2, ROWS, 5))}, ValueError, r"\[N, A\], found \(2, 30, 5\).*vmap"),
        ({"w": np.ones((5, 7))}, ValueError, r"\[L, A, B\], found \(5, 7\)"),
        ({"w": np.ones((4, 7, 5))}, ValueError, r"\[L, 5, B\].*found \(4, 7, 5\).*swapaxes"),
        ({"w": np.ones((32, 5, 7))}, ValueError, r"shape \(32,\).*found \(4,\).*shard"),
        ({"group_sizes": SIZES[None]}, ValueError, r"shape \(4,\).*found \(1, 4\)"),
        ({"rows": np.ones((ROWS, 5), np.int32)}, TypeError, "rows of dtype.*found int32"),
        ({"w": np.ones((4, 5, 7), np.int8)}, TypeError, "w of dtype.*found int8"),
        ({"group_sizes": np.ones(4)}, TypeError, "integer dtype, found float32"),
        ({"group_sizes": object()}, TypeError, "found object.*plan.group_sizes"),
        ({"preferred_element_type": "int32"}, TypeError, "preferred_element_type.*found int32"),
    )
    def test_bad_argument(self, change, error, message):
        rows, w, _ = operands()
        arguments = {"rows": rows, "w": w, "group_sizes": SIZES} | change
        with self.assertRaisesRegex(error, message):
            jax.eval_shape(lambda: grouped_matmul(**arguments))

    def test_bad_precision(self):
        rows, w, _ = operands()
        with self.assertRaisesRegex(ValueError, "Precision argument must be"):
            jax.eval_shape(lambda: _grouped_matmul.grouped_matmul(rows, w, SIZES, precision="max"))

    def test_operand_split_over_an_explicit_axis(self):
        rows, w, _ = operands()
        mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])
        with jax.set_mesh(mesh), self.assertRaisesRegex(ValueError, "4@ep.*inside a jax.shard_map"):
            grouped_matmul(rows, jax.device_put(w, P("ep")), SIZES)
