"""The warning about a default capacity that is mostly unused."""

import math
import threading
import warnings
from collections.abc import Sequence

import jax

from jax_ep._exchange.spec import Spec

_LARGE_TAIL_BYTES = 2**30
_warned = threading.Event()


def warn_of_large_tail(spec: Spec, slots: int, rows: Sequence[jax.Array]) -> None:
    """Once in a process. `slots` is T·K, which is also the mean of the ranks' real rows."""
    if not spec.default_capacity or spec.capacity <= slots or _warned.is_set():
        return
    row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in rows)
    tail_bytes = (spec.capacity - slots) * row_bytes
    if tail_bytes > _LARGE_TAIL_BYTES:
        _warned.set()
        warnings.warn(
            f"jax_ep's default capacity holds the worst case: {spec.capacity} rows, of which "
            f"balanced routing fills {slots}. The rest take {tail_bytes / 2**30:.1f} GiB on each "
            "rank, and zeroing them can take longer than the exchange. Pass capacity_factor=1.25 "
            "and zero_tail=False to dispatch or make_plan, and watch plan.dropped. To keep the "
            "worst case without this warning, pass capacity_factor=math.inf.",
            stacklevel=4,
        )
