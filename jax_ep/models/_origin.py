"""What a loaded layer remembers of its checkpoint, so that it can be exported."""

import dataclasses
from typing import Any

import numpy as np

from jax_ep._exchange.spec import experts_per_rank
from jax_ep._placement import moving
from jax_ep.models._layout import Layout


@dataclasses.dataclass(frozen=True)
class Origin:
    """A static attribute of the module, so it has no arrays."""

    layout: Layout = dataclasses.field(repr=False)
    indices: tuple[int, ...]
    dtypes: tuple[np.dtype | None, ...] = dataclasses.field(repr=False)  # None if quantised.
    homes: tuple[tuple[int, ...], ...] = dataclasses.field(repr=False)


def homes_of(placement: Any, experts: int, ranks: int, layers: int) -> np.ndarray:
    """[layers, R·L]: the expert in each row of the parameters, or E or more for padding."""
    rows = experts_per_rank(experts, ranks) * ranks
    homes = moving._homes("placement", placement)
    if homes is None:
        homes = np.arange(rows)
    elif (placement.num_experts, placement.num_ranks) != (experts, ranks):
        raise ValueError(
            f"expected a placement of {experts} experts on {ranks} ranks, found one of "
            f"{placement.num_experts} on {placement.num_ranks}. Plan one for this model and group."
        )
    if homes.shape[:-1] not in ((), (layers,)):
        raise ValueError(
            f"expected one placement, or a stack of {layers}, found a stack of shape "
            f"{homes.shape[:-1]}. Pass one for each layer."
        )
    return np.broadcast_to(homes, (layers, rows))
