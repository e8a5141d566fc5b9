"""Planning, and sending tokens to their experts."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_ep._common import checks
from jax_ep._common.quantization import FP8
from jax_ep._exchange import primitives
from jax_ep._exchange.payload import Payload, PerSlot
from jax_ep._exchange.plan import Plan, open_plan
from jax_ep._exchange.spec import PLAN_NAME, Routes, Spec, resolve_capacity
from jax_ep._runtime.group import Group

# Up to this many slots and tokens per rank, "auto" takes the latency mode.
_LATENCY_SLOTS, _LATENCY_TOKENS = 4096, 2048


def dispatch(
    x: Any,
    expert_ids: ArrayLike,
    *,
    group: Group,
    num_experts: int,
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    mode: str = "auto",
    zero_tail: bool = True,
    unique_ids: bool = False,
    fp8: FP8 | None = None,
) -> tuple[Any, Plan]:
    """Sends each token to the ranks of its experts, and lays the rows out in expert order.

    Expert e lives on rank e // L, with L = ceil(num_experts / group.size). Rows are ordered by
    local expert, source rank, token and slot. With two ranks and four experts:

    ```text
    rank 0: x = [a, b], expert_ids = [[0, 2], [1, 0]]  ->  rows = [a, b, b, c], counts = [2, 2]
    rank 1: x = [c, d], expert_ids = [[3, 1], [2, -1]] ->  rows = [a, d, c],    counts = [2, 1]
    ```

    Args:
      x: [T, H] in bfloat16, float16 or float32: this rank's tokens. Also `Quantized` tokens, or
        a tuple of these and `PerSlot` values, which travel in one call.
      expert_ids: [T, K] integers. An id outside [0, num_experts) masks its slot.
      group: the ranks that take part.
      num_experts: the number of experts over all ranks.
      capacity: the number of rows. The default holds the worst case, so nothing drops. With
        less, the fullest experts lose their last rows, and the plan says which.
      capacity_factor: sets the capacity instead, as a multiple of the rows that balanced routing
        sends a rank, with room for `alignment`'s padding added. Above 4096 rows it is rounded up
        to whole tiles of 128. It never exceeds the worst case, which `math.inf` asks for.
      alignment: each expert's group is padded with zero rows to a multiple of this.
      mode: "auto", "throughput" or "latency". Latency mode plans inside the dispatch's kernel,
        which is faster for few tokens. The result is the same.
      zero_tail: whether the rows after the last group are zero, or left unspecified.
      unique_ids: promises that no token repeats an expert, which lowers the default capacity.
      fp8: sends x, or the first array of a tuple, as FP8.

    Returns:
      `rows`, [capacity, H] in x's dtype (a tuple for a tuple), and the `Plan` that `combine` needs.
    """
    ids = checks.expert_ids(expert_ids)
    spec = _spec(
        "dispatch",
        ids,
        group,
        num_experts,
        capacity,
        capacity_factor,
        alignment,
        mode,
        zero_tail,
        unique_ids,
    )
    payload = Payload(x, fp8, ids.shape)
    if _plans_in_dispatch(spec, *ids.shape):
        results, arrays = primitives.plan_dispatch(payload.operands, payload.spec, ids, spec)
        plan = _named_plan(spec, arrays)
    else:
        plan = _named_plan(spec, primitives.plan(ids, spec))
        results = primitives.dispatch(payload.operands, payload.spec, plan._routes, spec)
    return payload.rows(results, plan._routes, spec), plan


def make_plan(
    expert_ids: ArrayLike,
    *,
    group: Group,
    num_experts: int,
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    mode: str = "auto",
    zero_tail: bool = True,
    unique_ids: bool = False,
) -> Plan:
    """Returns the plan that `dispatch` would, and sends no tokens."""
    ids = checks.expert_ids(expert_ids)
    spec = _spec(
        "make_plan",
        ids,
        group,
        num_experts,
        capacity,
        capacity_factor,
        alignment,
        mode,
        zero_tail,
        unique_ids,
    )
    return _named_plan(spec, primitives.plan(ids, spec))


def redispatch(x: Any, plan: Plan, *, fp8: FP8 | None = None) -> Any:
    """Sends x along a plan's routes, with its options. `x` and `fp8` are as in `dispatch`."""
    return _send("redispatch", x, plan, fp8)


def dispatch_slots(v: ArrayLike, plan: Plan) -> jax.Array:
    """Sends one value per slot, such as its router weight, to its row: [T, K] -> [capacity].

    `v` is bfloat16, float16, float32, or an integer of up to 32 bits.
    """
    return _send("dispatch_slots", PerSlot(v), plan, None)


def _send(op: str, x: Any, plan: Plan, fp8: FP8 | None) -> Any:
    spec, routes = open_plan(op, plan)
    payload = Payload(x, fp8, routes.rows.shape)
    return payload.rows(
        primitives.dispatch(payload.operands, payload.spec, routes, spec), routes, spec
    )


def _plans_in_dispatch(spec: Spec, tokens: int, slots: int) -> bool:
    heaps = spec.group._heaps
    few = tokens * slots <= _LATENCY_SLOTS and tokens <= _LATENCY_TOKENS
    # A call with several results cannot be relied on to overlap.
    wanted = few and not spec.group._overlap if spec.mode == "auto" else spec.mode == "latency"
    return (
        wanted
        and heaps is not None
        and heaps.kernels.can_plan_in_dispatch(spec.group.size, spec.local_experts)
    )


def _spec(
    op: str,
    ids: jax.Array,
    group: Any,
    num_experts: int,
    capacity: int | None,
    capacity_factor: float | None,
    alignment: int,
    mode: str,
    zero_tail: bool,
    unique_ids: bool,
) -> Spec:
    if not isinstance(group, Group):
        raise TypeError(
            f"{op} expected group to be a jax_ep.Group, found {type(group).__name__}. "
            "Make one with jax_ep.Group(mesh, axis) or jax_ep.Group.local(ranks, axis)."
        )
    group._check_call(op)
    num_experts = checks.integer("num_experts", num_experts, 1, 2**24)
    alignment = checks.integer("alignment", alignment, 1)
    tokens, slots = ids.shape
    group._check_slots(slots)
    rows = resolve_capacity(
        capacity,
        capacity_factor=capacity_factor,
        num_ranks=group.size,
        tokens=tokens,
        slots=slots,
        num_experts=num_experts,
        alignment=alignment,
        unique_ids=unique_ids,
    )
    mode = checks.choice("mode", mode, ("auto", "throughput", "latency"))
    zero_tail = checks.flag("zero_tail", zero_tail)
    default = capacity is None and capacity_factor is None
    return Spec(group, num_experts, rows, alignment, mode, zero_tail, default_capacity=default)


def _named_plan(spec: Spec, arrays: list[jax.Array]) -> Plan:
    counts, group_sizes, kept, dropped, *routes = (checkpoint_name(a, PLAN_NAME) for a in arrays)
    return Plan(counts, group_sizes, kept, dropped, Routes(*routes), spec)
