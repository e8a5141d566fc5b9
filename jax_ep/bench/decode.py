"""Checks and times `nn.MoE`'s forward pass on a few tokens, beside the reading of its weights."""

import argparse
import functools
import itertools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep
from jax_ep import launch
from jax_ep._experts.quantized import as_floats
from jax_ep.bench import _flags, _layers, _output, _plot, _timing
from jax_ep.bench._output import Record
from jax_ep.bench._ranks import Ranks, smallest
from jax_ep.bench._routing import InputError
from jax_ep.models.families import MODELS

_FORMATS = "bf16", "fp8", "mxfp4", "int4"
_TOLERANCE = 2**-6


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ep.bench.decode", description=__doc__, allow_abbrev=False
    )
    add, positive = parser.add_argument, _flags._positive
    add("--model", choices=MODELS, default="qwen3-30b", metavar="NAME", help=", ".join(MODELS))
    add("--hidden", dest="width", type=positive, metavar="H", help="the hidden size")
    add("--experts", dest="num_experts", type=positive, metavar="E", help="the number of experts")
    add("--slots", dest="top_k", type=positive, metavar="K", help="choices per token")
    add("--intermediate", type=positive, metavar="F", help="the width inside an expert")
    add("--tokens", nargs="+", type=positive, default=[1, 8, 32, 128], help="on all ranks")
    add("--ranks", type=positive, metavar="R", help="default: one per device")
    add("--weights", nargs="+", choices=_FORMATS, default=["bf16"])
    add("--layers", type=positive, default=8, metavar="N", help="run in turn (default: 8)")
    add("--precise", action="store_true", help="sets the option of that name")
    add("--plot", metavar="FILE", help="draws tokens against time")
    _output.add_flag(parser)
    return parser


def _make_layers(args: argparse.Namespace, group: jax_ep.Group, format: str) -> tuple[Any, Any]:
    """A function of (state, x), and each layer's state."""
    from flax import nnx

    from jax_ep import nn

    model = MODELS[args.model]
    names = "width", "intermediate", "num_experts", "top_k"
    *sizes, top_k = (getattr(args, name) or getattr(model, name) for name in names)
    settings = {name: getattr(model, name) for name in ("activation", "gated", "use_bias")}
    settings |= {"router": jax_ep.Router(top_k=top_k, normalize=top_k > 1), "group": group}
    settings |= {"options": jax_ep.MoEOptions(precise=args.precise), "param_dtype": jnp.bfloat16}
    states = []
    for seed in range(args.layers):
        try:
            layer = nn.MoE(sizes[0], sizes[1], sizes[2], rngs=nnx.Rngs(seed), **settings)
            if format != "bf16":
                layer.quantize(format)
        except ValueError as error:
            raise InputError(str(error)) from None
        graph, state = nnx.split(layer)
        states.append(state)
    return functools.partial(nnx.merge, graph), states


def _in_turn(layer: Any, states: Any, tokens: Any) -> tuple[jax.Array, jax.Array]:
    """Each layer has tokens of its own, and has to wait for the layer before."""
    y: Any = None
    for state, x in zip(states, tokens, strict=True):
        x = x if y is None else x + y / 64
        y, _ = layer(state)(x)
    return x, y


def _inspect(layer: Any, state: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A layer's result when every expert takes every token, and how many experts were chosen."""
    from jax_ep.nn._weights import network_arrays

    module = layer(state)
    routing = module(x, return_routing=True)[1].routing
    p = as_floats(network_arrays(module.experts, None, "experts"), x.dtype)

    def product(subscripts: str, *operands: jax.Array) -> jax.Array:
        # XLA lacks some CPU products from bfloat16 to float32.
        wide = jnp.float32 if jax.default_backend() == "cpu" else x.dtype
        arrays = (array.astype(wide) for array in operands)
        return jnp.einsum(subscripts, *arrays, preferred_element_type=jnp.float32)

    hidden = product("th,ehpf->ptef", x, p["w_in"])
    hidden += p["b_in"].swapaxes(0, 1)[:, None] if "b_in" in p else 0
    rows = product("tef,efh->teh", module._network._activate(*hidden).astype(x.dtype), p["w_out"])
    rows += p["b_out"][None] if "b_out" in p else 0
    chosen = jax.nn.one_hot(routing.expert_ids, rows.shape[1])
    y = (rows * (chosen * routing.weights[..., None]).sum(1)[..., None]).sum(1)
    return y, chosen.any((0, 1)).sum()


def _compile(layer: Any, states: Any, count: int) -> tuple[Any, Any, Any]:
    """Each layer's tokens, and `_in_turn` and `_inspect` for them."""
    shape = len(states), count, layer(states[0]).hidden
    tokens = list(np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16))
    program = jax.jit(functools.partial(_in_turn, layer)).lower(states, tokens).compile()
    tokens = jax.device_put(tokens, program.input_shardings[0][1])
    return (
        tokens,
        program,
        jax.jit(functools.partial(_inspect, layer)).lower(states[0], tokens[0]).compile(),
    )


def _measure(states: Any, tokens: Any, program: Any, inspect: Any) -> Record:
    """Times are for one layer."""
    call = functools.partial(program, states, tokens)
    # As in a decoding loop. Results that pile up have new addresses, and XLA then edits its graph.
    seconds = float(np.median(_timing.sample(call, room=100, kept=1))) / len(states)
    x, y = call()
    error = float(_layers.error(y, inspect(states[-1], jax.device_put(x, tokens[0].sharding))[0]))
    active = np.mean([inspect(*pair)[1] for pair in zip(states, tokens, strict=True)])
    each = sum(array.nbytes / len(array) for array in jax.tree.leaves(states[0]["experts"]))
    row = {"tokens": len(x), "us": seconds * 1e6, "experts": active, "bytes": active * each}
    return row | {"error": error, "right": error <= _TOLERANCE}


def plot(figure: Any, rows: list[Record], title: str) -> None:
    axes = figure.subplots()
    for format, own in itertools.groupby(rows, lambda row: row["weights"]):
        tokens, times, limits = zip(
            *sorted((row["tokens"], row["us"], row["limit_us"]) for row in own), strict=True
        )
        (line,) = axes.loglog(tokens, times, marker="o", label=format)
        axes.loglog(tokens, limits, linestyle=":", color=line.get_color())
    axes.plot([], [], linestyle=":", color="grey", label="reading the active experts")
    axes.set(xlabel="Tokens", ylabel="µs for one layer", title=title)
    counts = sorted({row["tokens"] for row in rows})
    axes.set_xticks(counts, map(str, counts))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()


def _run(args: argparse.Namespace) -> int:
    if not _layers.HAS_FLAX:
        raise InputError("this benchmark needs Flax. Run: pip install flax")
    figure = args.plot and _plot.figure(6.4, 4)
    launch.initialize()
    ranks, rows = Ranks(args.ranks or jax.device_count()), []
    out = _output.Output(args, leader=jax.process_index() == 0)
    rate, device = _timing.copy_rate(), jax.devices()[0].device_kind
    with ranks.group() as group:
        out.show(f"{device}, jax {jax.__version__}, {group}, copying {rate / 1e9:.0f} GB/s")
        out.show("weights  tokens  experts        µs  limit, µs  x limit    error")
        for format in args.weights:
            layer, states = _make_layers(args, group, format)
            for count in args.tokens:
                row = {"weights": format} | _measure(states, *_compile(layer, states, count))
                group.check()
                row["limit_us"] = row["bytes"] * ranks.sharing() / ranks.count / rate * 1e6
                row["over_limit"] = row["us"] / row["limit_us"]
                line = "{weights:7}{tokens:8}{experts:9.1f}{us:10.1f}{limit_us:11.1f}"
                line += "{over_limit:9.2f}{error:9.1e}" + ("" if row["right"] else "  WRONG")
                out.show(line.format(**row))
                rows.append(row)
            del states  # Or two formats would be in memory at once.
    out.finish({**_output.machine(), "ranks": ranks.count, "copy_rate": rate, "rows": rows})
    if figure and jax.process_index() == 0:
        plot(figure, rows, f"{args.model} on {device}")
        _plot.save(figure, args.plot)
    smallest(0)  # a barrier: no process may fail, and so end the job, before the report is out
    return 0 if all(row["right"] for row in rows) else 1


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    try:
        return _run(parser.parse_args(argv))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
