"""The lookup tables that a placement brings to the devices, built on the host."""

import numpy as np

# An expert's tokens are shared out in 2**BITS parts. An expert and a part make one int32 key.
BITS = 12
# Of experts and of ranks. A placement holds a table of ranks by replicas.
MAX_EXPERTS = 2**13
# Sorts after every expert, padding included.
_UNUSED = 2 * MAX_EXPERTS


def routes(
    experts: np.ndarray, shares: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the replicas in order of expert, and for each sending rank where their keys end."""
    flat = np.where(experts < 0, _UNUSED, experts).ravel()
    order = np.argsort(flat, kind="stable")
    expert, node = flat[order], np.repeat(nodes, experts.shape[1])[order]
    sent = _near_first(expert, node, shares.ravel()[order], np.bincount(nodes) / len(nodes))
    running = np.cumsum(sent, axis=1)
    running -= (running - sent)[:, np.searchsorted(expert, expert)]
    parts = np.rint(running * 2**BITS).astype(np.int64).clip(0, 2**BITS)
    parts[:, np.searchsorted(expert, expert, side="right") - 1] = 2**BITS
    return order.astype(np.int32), ((expert << BITS) + parts).astype(np.int32)[nodes]


def _near_first(
    expert: np.ndarray, node: np.ndarray, share: np.ndarray, demand: np.ndarray
) -> np.ndarray:
    """[nodes, replicas]: the part of each node's tokens for an expert that a replica gets.

    A node fills its own replicas first. What it has left goes to the replicas with room left, so
    every replica still gets its share.
    """
    _, expert = np.unique(expert, return_inverse=True)
    supply = np.zeros((len(demand), expert.max() + 1))
    np.add.at(supply, (node, expert), share)
    stays = np.minimum(supply, demand[:, None])
    near = share * _ratio(stays, supply)[node, expert]
    room = share - near
    far = (demand[:, None] - stays)[:, expert] * _ratio(room, np.bincount(expert, room)[expert])
    return (far + np.where(node == np.arange(len(demand))[:, None], near, 0)) / demand[:, None]


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / np.where(b > 0, b, 1)


def copies(experts: np.ndarray, homes: int) -> np.ndarray:
    """int32[3, R·spare]: how `pieces.copied` fills the spares from each rank's first homes.

    Spares of one expert form a run. The rows are: for the first of each run, the home to read,
    and otherwise an index past the end; the depth in the run; and where in the runs each spare is.
    """
    spares = experts[:, homes:].ravel()
    offered = experts[:, : min(homes, experts.shape[1] - homes)].ravel()
    index_of = {expert: index for index, expert in enumerate(offered.tolist())}
    source = np.array([index_of.get(e, len(offered)) for e in spares.tolist()], np.int32)
    order = np.argsort(source, kind="stable")
    source = source[order]
    depth = np.where(source < len(offered), np.arange(len(source)) - source.searchsorted(source), 0)
    rows = np.where(depth == 0, source, len(offered)), depth, np.argsort(order)
    return np.stack(rows).astype(np.int32)
