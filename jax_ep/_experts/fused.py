"""The built-in experts on one rank, with a backward pass that needs only the first product."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._experts import lora, sealed, select, steps
from jax_ep._experts.feed_forward import FeedForward, Params, first_matrices
from jax_ep._experts.matmul import default_precision
from jax_ep._experts.quantized import as_floats

_ROWS_OF_ONES = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A rank's rows, in expert order."""

    sizes: jax.Array  # int32[L]
    index: jax.Array  # int32[N]: each row's token, or -1 for padding
    weights: jax.Array | None  # float32[N]: each row's routing weight, or 0 for padding


@dataclasses.dataclass(frozen=True)
class Fused:
    """Takes tokens that are not yet in expert order, and parameters in their dtype."""

    network: FeedForward
    activate: sealed.Activate
    alignment: int  # Groups are padded to a multiple of this.
    precision: Any

    @staticmethod
    def of(network: FeedForward, x: jax.Array, params: Params, on_gpu: bool) -> "Fused | None":
        """None where the network runs better as separate operations."""
        inner, out = params["w_out"].shape[1:]
        parts = network._parts
        if (activate := sealed.seal(network._activate, parts, (len(x), inner))) is None:
            return None
        alignment = 1
        if on_gpu:
            alignment = select.fused_alignment(x.dtype, (x.shape[1], inner, out), activate, parts)
        return Fused(network, activate, alignment, default_precision()) if alignment else None

    def padded(self, x: jax.Array, params: Params) -> tuple[jax.Array, Params]:
        """The round's operands. Further columns of its output are then cut off."""
        return x, params

    def received(self, send: Callable[..., Any], x: jax.Array, fp8: Any) -> Any:
        """Tokens or cotangents, by way of `send(x, fp8)`."""
        return send(x, fp8)

    def usable(self, params: Params, dtype: Any, after: Any = None) -> Params:
        return as_floats(params, dtype, after)

    def forward(
        self, params: Params, tokens: jax.Array, rows: Rows, keep: bool
    ) -> tuple[jax.Array, Any]:
        """The experts' unweighted output, and with `keep` what `backward` needs."""
        run, named, factors = Products(self, rows), self.network._named, self._factors(params)
        b_in = jax.lax.collapse(params["b_in"], 1) if "b_in" in params else None
        low_in = low_out = None
        if "lora_in_a" in params:
            low_in = named(run.of_tokens(tokens, factors["lora_in_a"]))
        first = tokens, rows.index, first_matrices(params), b_in, low_in, factors["lora_in_b"]
        active, *hidden = run(steps.first_product, *first, keep_hidden=keep, **self._static())
        if "lora_out_a" in params:
            low_out = named(run.of_rows(active, [factors["lora_out_a"]]))
        second = active, [params["w_out"]], params.get("b_out"), low_out, factors["lora_out_b"]
        return run.of_rows(*second), (named(hidden[0]), low_in, low_out) if keep else None

    def backward(
        self,
        params: Params,
        tokens_after: Callable[[jax.Array], Any],
        rows: Rows,
        kept: Any,
        cotangents: jax.Array,
        wanted: Container[str],
    ) -> dict[str, jax.Array]:
        """The wanted gradients: of `params` by name, of the "rows", and of their "weights".

        `tokens_after(array)` gives the tokens, which are not needed until `array` is there.
        """
        assert rows.weights is not None
        run, factors, weights = Products(self, rows), self._factors(params), rows.weights
        (hidden, low_in, low_out), d_low_in, d_low_out = kept, None, None
        if low_out is not None:
            d_low_out = run.of_tokens(cotangents, factors["lora_out_b"].mT)
        d_hidden, weighted, dots, *narrow = self._hidden_gradient(
            run, params, cotangents, hidden, d_low_out, factors["lora_out_a"]
        )
        if low_in is not None:
            d_low_in = run.of_rows(d_hidden, [factors["lora_in_b"]], transposed=True)
        inner, tokens = weighted.shape[1], functools.cache(lambda: tokens_after(d_hidden))
        wide = functools.cache(lambda: self._wide(cotangents))
        of_matrices = functools.partial(self._matrix_gradients, run)
        columns = {"w_in": range(d_hidden.shape[1])}
        columns |= {"w_gate": range(inner), "w_up": range(inner, 2 * inner)}

        @functools.cache
        def d_first() -> dict[str, jax.Array]:
            own = {name: span for name, span in columns.items() if name in wanted}
            return dict(zip(own, of_matrices(tokens(), d_hidden, own.values(), False), strict=True))

        def d_matrix(name: str) -> jax.Array:
            return d_first()[name]

        def d_weights() -> jax.Array:
            if "b_out" not in params:
                return dots
            of_bias = run.of_tokens(wide(), self._padded(params["b_out"][..., None], 2))
            return dots + of_bias[:, 0].astype(jnp.float32)

        def scaled(values: Any) -> jax.Array:
            """Padding has no weight, and may not be finite."""
            products = jnp.where(weights[:, None] == 0, 0, weights[:, None] * values)
            return self._padded(products.astype(weighted.dtype), 1)

        def d_b_in() -> jax.Array:
            # If all blocks gathered the same row, they would queue for one line of the cache.
            ones = jnp.ones((_ROWS_OF_ONES, self.alignment), weighted.dtype)
            return run.outer(ones, d_hidden, index=jnp.fmod(rows.index, _ROWS_OF_ONES))[:, 0]

        def d_rows() -> jax.Array:
            given = narrow or [d_hidden]
            return self._rows_gradient(run, params, given, d_low_in, factors["lora_in_a"])

        def cut(name: str, array: jax.Array, axis: int) -> jax.Array:
            return jax.lax.slice_in_dim(array, 0, params[name].shape[axis], axis=axis)

        gradients: dict[str, Callable[[], jax.Array]] = {
            "weights": d_weights,
            "b_out": lambda: run.outer(wide(), scaled(1))[..., 0],
            "lora_out_a": lambda: cut("lora_out_a", run.rows_outer(weighted, d_low_out), 2),
            "lora_out_b": lambda: cut(
                "lora_out_b", run.outer(cotangents, scaled(low_out.astype(jnp.float32))).mT, 1
            ),
            "w_out": lambda: of_matrices(cotangents, weighted, [range(inner)], True)[0],
            "b_in": d_b_in,
            "lora_in_b": lambda: cut("lora_in_b", run.rows_outer(d_hidden, low_in).mT, 1),
            "rows": d_rows,
            "lora_in_a": lambda: cut("lora_in_a", run.outer(tokens(), d_low_in), 2),
            **{name: functools.partial(d_matrix, name) for name in columns},
        }
        found = {}
        for name in filter(wanted.__contains__, gradients):
            found[name] = gradients[name]()
            if name != "weights":
                # This order frees the most memory soonest, and XLA does not always find it.
                found[name], d_hidden = jax.lax.optimization_barrier((found[name], d_hidden))
            if name in params:
                found[name] = found[name].reshape(params[name].shape)
        return found

    def _matrix_gradients(
        self,
        run: "Products",
        tokens: Any,
        rows: jax.Array,
        spans: Iterable[range],
        transposed: bool,
    ) -> list[jax.Array]:
        """One for each span of the rows' columns."""
        return [run.outer(tokens, rows, columns, transposed=transposed) for columns in spans]

    def _hidden_gradient(
        self, run: "Products", params: Params, cotangents: Any, hidden: jax.Array, *lora: Any
    ) -> Any:
        """Its step's results. Any further ones stand for the first in `_rows_gradient`."""
        operands = cotangents, run.rows.index, params["w_out"], hidden, run.rows.weights, *lora
        return run(steps.hidden_gradient, *operands, **self._static())

    def _rows_gradient(
        self, run: "Products", params: Params, d_hidden: Sequence[jax.Array], *lora: Any
    ) -> jax.Array:
        return run.of_rows(d_hidden[0], first_matrices(params), None, *lora, transposed=True)

    def _wide(self, received: Any) -> jax.Array:
        """Cotangents, for the products that stand for a bias."""
        return received

    def _static(self) -> dict[str, Any]:
        return {"activate": self.activate, "parts": self.network._parts}

    def _factors(self, params: Params) -> dict[str, Any]:
        """LoRA's matrices, or None for each that is missing."""
        factors = {}
        for a, b in lora.FACTORS.values():
            factors[a] = self._padded(params[a], 2) if a in params else None
            factors[b] = self._padded(jax.lax.collapse(params[b], 2), 1) if b in params else None
        return factors

    def _padded(self, array: jax.Array, axis: int) -> jax.Array:
        """To the narrowest matrix that the kernels take. So biases too are products."""
        padding = [(0, -n % self.alignment * (i == axis)) for i, n in enumerate(array.shape)]
        return jnp.pad(array, padding)


@dataclasses.dataclass(frozen=True)
class Products:
    """The steps, for one set of rows."""

    experts: Fused
    rows: Rows

    def __call__(self, step: Callable[..., Any], *operands: Any, **static: Any) -> Any:
        aligned, precision = self.experts.alignment > 1, self.experts.precision
        return step(self.rows.sizes, *operands, aligned=aligned, precision=precision, **static)

    def of_tokens(self, tokens: jax.Array, matrices: jax.Array) -> jax.Array:
        static = {"activate": _unchanged, "parts": 1, "keep_hidden": False}
        return self(steps.first_product, tokens, self.rows.index, [matrices], None, **static)[0]

    def of_rows(
        self, rows: jax.Array, matrices: Any, bias: Any = None, *more: Any, transposed: bool = False
    ) -> jax.Array:
        return self(steps.row_product, rows, matrices, bias, *more, transposed=transposed)[0]

    def outer(
        self,
        tokens: jax.Array,
        rows: Any,
        columns: range | None = None,
        index: jax.Array | None = None,
        transposed: bool = False,
    ) -> jax.Array:
        index = self.rows.index if index is None else index
        static = {"columns": columns or range(rows.shape[1]), "transposed": transposed}
        return self(steps.weight_gradient, tokens, index, rows, **static)[0]

    def rows_outer(self, left: jax.Array, right: Any) -> jax.Array:
        numbers = jnp.arange(len(left), dtype=jnp.int32)
        return self.outer(left, right, index=jnp.where(self.rows.index < 0, -1, numbers))


def _unchanged(x: jax.Array) -> jax.Array:
    return x
