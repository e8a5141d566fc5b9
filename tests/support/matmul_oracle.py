"""The grouped matmul and its gradients in NumPy."""

import numpy as np


def groups(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def oracle(rows, w, sizes, ct):
    """The result and both gradients, in float64."""
    rows, w, ct = (np.asarray(x, np.float64) for x in (rows, w, ct))
    out, d_rows, d_w = np.zeros_like(ct), np.zeros_like(rows), np.zeros_like(w)
    for expert, group in enumerate(groups(sizes)):
        out[group] = rows[group] @ w[expert]
        d_rows[group] = ct[group] @ w[expert].T
        d_w[expert] = rows[group].T @ ct[group]
    return out, d_rows, d_w
