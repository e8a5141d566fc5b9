"""The layer as a function, for those who bring their own experts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jax_ep._common import axes as _axes
from jax_ep._common import checks
from jax_ep._common.axes import Axes
from jax_ep._exchange.spec import OUTPUT_NAME
from jax_ep._experts.feed_forward import FeedForward
from jax_ep._moe import arguments, dropless
from jax_ep._moe.options import MoEOptions
from jax_ep._moe.rounds import Experts, Round
from jax_ep._moe.sharding import Sharded
from jax_ep._moe.top_k import count_slots
from jax_ep._placement import Placement
from jax_ep._runtime.group import Group


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoEStats:
    """What a call did, over the group and every other axis that the layer mapped itself.

    Attributes:
      load: int32[E], the slots that chose each expert, dropped or not.
      dropped: int32[], the slots that were dropped.
      rounds: int32[], the most rounds that any rank ran.
    """

    load: jax.Array
    dropped: jax.Array
    rounds: jax.Array


Routed = Callable[..., tuple[jax.Array, MoEStats]]


def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    experts: Experts,
    params: Any,
    *,
    group: Group,
    num_experts: int,
    options: MoEOptions = MoEOptions(),  # noqa: B008 (it is frozen)
    param_specs: Any = None,
    placement: Placement | None = None,
    alignment: int = 1,
    zero_tail: bool = True,
) -> tuple[jax.Array, MoEStats]:
    """Gives each token the weighted sum of its experts' outputs. By default nothing is dropped.

    Call it on global arrays, or on one rank's inside a `shard_map` or `vmap` over the group.
    Call it under `jit`, since every eager call compiles again:

    ```python
    def experts(w, rows, group_sizes):
        return jax_ep.grouped_matmul(rows, w, group_sizes)

    y, stats = jax_ep.moe(x, expert_ids, weights, experts, w, group=group, num_experts=len(w))
    ```

    Args:
      x: [..., H] in bfloat16, float16 or float32.
      expert_ids: [..., K] integers. An id outside [0, num_experts) masks its slot.
      weights: [..., K] floats.
      experts: maps one rank's `(params, rows, group_sizes)` to rows of any width. It may be
        called several times, with different numbers of rows, and must treat each row by itself.
      params: a pytree of arrays whose first axis is the expert: E or R·L long, or L inside a map.
        With a placement: R·L, or R·(L + spare) as `Placement.replicate` gives them (L + spare
        inside a map). Each replica then gets only its own tokens' gradient, so differentiate
        through `replicate`, which sums them at the homes.
      group: the ranks that hold the experts.
      num_experts: E.
      options: the capacity, and how tokens are split and sent.
      param_specs: how `experts` wants `params` split, as a prefix tree of `PartitionSpec`. By
        default only the first axis is, over the group. `P()` gives every rank a whole array. Any
        other axis named is tensor parallel: `experts` returns partial sums, which are added up.
      placement: a `Placement`, with `params` in its order.
      alignment: as in `dispatch`.
      zero_tail: as in `dispatch`. False is faster, if `experts` keeps whatever is in the tail,
        and in its cotangent, out of the gradients of `params`. `grouped_matmul` does.

    Returns:
      [..., H] in the dtype and width of the experts' rows, and `MoEStats`.
    """
    checks.instance("group", group, Group, "jax_ep.Group(mesh, axis)")
    checks.instance("options", options, MoEOptions, "jax_ep.MoEOptions()")
    num_experts = checks.integer("num_experts", num_experts, 1, 2**24)
    alignment = checks.integer("alignment", alignment, 1)
    if not callable(experts):
        raise TypeError(
            f"expected experts to be a function, found {type(experts).__name__}. "
            "Call moe(x, expert_ids, weights, experts, params, ...)."
        )
    tokens = arguments.tokens(x, expert_ids, weights)
    if not isinstance(experts, FeedForward):
        experts = arguments.checked_experts(experts)
    one_round = Round(group, num_experts, experts, options, alignment, zero_tail)
    specs = {"experts": P(group._axis) if param_specs is None else param_specs}
    return Layer(one_round)(tokens, {"experts": params}, specs, placement)


def _experts_alone(routed: Routed, tokens: Any, *_: Any) -> tuple[jax.Array, MoEStats]:
    return routed(tokens)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The one way through the layer, for `moe` and `nn.MoE`.

    `body(routed, tokens, params, axes)` is what a rank does with its [T, ...] tokens, around
    `routed((x, ids, weights), beside=None)`, which runs the experts. It gives [T, H], and
    statistics over `axes`. Equal layers may share a trace, so it must hold no array.
    """

    one_round: Round
    body: Callable[[Routed, Any, Any, Axes], tuple[Any, Any]] = _experts_alone

    def __call__(
        self,
        tokens: Sequence[jax.Array],
        params: dict[str, Any],
        specs: dict[str, Any],
        placement: Placement | None,
    ) -> tuple[Any, Any]:
        """Takes [..., N] tokens, x first. `params["experts"]` is for the experts."""
        group, num_experts = self.one_round.group, self.one_round.num_experts
        experts, expert_specs = arguments.parameters(
            params["experts"], specs["experts"], group, num_experts, placement
        )
        params, specs = params | {"experts": experts}, specs | {"experts": expert_specs}

        def on_rank(tokens: Any, given: Any, axes: Axes) -> tuple[jax.Array, Any]:
            params, placement = given

            def routed(slots: Any, beside: Partial | None = None) -> tuple[jax.Array, MoEStats]:
                return run_rounds(
                    self.one_round, slots, params["experts"], placement, expert_specs, axes, beside
                )

            return self.body(routed, tokens, params, axes)

        whole = jax.tree.map(lambda _: P(), placement)
        sharded = Sharded(on_rank, group, (specs, whole), self.one_round.options.token_spec)
        return sharded(tokens, (params, placement))


def run_rounds(
    one_round: Round,
    tokens: Any,
    params: Any,
    placement: Placement | None,
    specs: Any,
    axes: Axes,
    beside: Partial | None = None,
) -> tuple[jax.Array, MoEStats]:
    """One rank's part of the layer, from its (x, ids, weights). Statistics are over `axes`.

    `beside` gives a further term. It is part of the first round, whose exchanges it can overlap.
    """
    x, ids, weights = tokens
    group = one_round.group
    ids = jnp.where((ids >= 0) & (ids < one_round.num_experts), ids, -1)
    ids = _axes.vary(ids, axes)
    load = jax.lax.psum(count_slots(ids, one_round.num_experts), axes)

    # Gradients are summed where a value starts to vary. Here that is once, on tokens; left to the
    # operations it would be in every round, on rows.
    named = {axis for spec in jax.tree.leaves(specs) for axis in _axes.named_in(spec)}
    x, weights, params = _axes.vary((x, weights, params), named | _axes.varying(ids))
    if placement is not None:
        ids = placement.route(ids, group=group)
        params = arguments.replicated(params, specs, placement, group)
        one_round = dataclasses.replace(one_round, num_experts=placement.num_replicas)
    routed = _axes.varying(ids)
    ids = _axes.vary(ids, _axes.varying(x))

    def statistic(value: jax.Array) -> jax.Array:
        over = _axes.ordered({*axes, *(_axes.varying(value) - routed)})
        return jax.lax.pmax(_axes.vary(jax.lax.stop_gradient(value), over), over)

    shapes = [(count, ids.shape[1]) for count in one_round.micro_batches(len(ids))]
    capacities = [one_round.capacity(*shape) for shape in shapes]
    first = functools.partial(one_round.run, capacities, beside=beside)
    dropped, rounds = jnp.int32(0), jnp.int32(1)
    if capacities == [one_round.worst_case(*shape) for shape in shapes]:
        y, _ = first(ids, x, weights, params)
    elif not one_round.options.dropless:
        y, left = first(ids, x, weights, params)
        dropped = statistic(jax.lax.psum((left >= 0).sum(dtype=jnp.int32), axes))
    else:
        # Half the rows leave room for the float32 sums of the parameters' gradients.
        half = math.ceil(sum(capacities) / (2 * one_round.alignment)) * one_round.alignment
        later = functools.partial(one_round.run, [half])
        y, rounds = dropless.run(first, later, ids, x, weights, params)
        y, rounds = checkpoint_name(y, OUTPUT_NAME), statistic(rounds)
    return y, MoEStats(load, dropped, rounds)
