"""Times loading a checkpoint, beside reading its bytes: `python -m jax_ep.bench.checkpoint`."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep.nn  # noqa: F401 (now, so that Flax does not count as the loader's memory)
from jax_ep import Group
from jax_ep.bench import _output
from jax_ep.models import Architecture, load_layers
from jax_ep.models.families import MODELS

__all__: list[str] = []

_REPEATS = 3


def _write(folder: Path, sizes: Architecture, layers: int) -> None:
    """In Qwen3's layout, a file for each layer. The experts are equal, to spare memory."""
    from safetensors.numpy import save_file

    h, f, e = sizes.width, sizes.intermediate, sizes.num_experts
    values = np.random.default_rng(0).normal(size=max(f, e) * h).astype(jnp.bfloat16)
    shapes = {"gate_proj": (f, h), "up_proj": (f, h), "down_proj": (h, f)}
    shapes = {f"experts.{i}.{name}": shape for i in range(e) for name, shape in shapes.items()}
    files: dict[str, str] = {}
    for layer in range(layers):
        tensors = {
            f"model.layers.{layer}.mlp.{name}.weight": values[: rows * columns].reshape(rows, -1)
            for name, (rows, columns) in (shapes | {"gate": (e, h)}).items()
        }
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    config = {"model_type": "qwen3_moe", "num_hidden_layers": layers, "hidden_size": h}
    config |= {"moe_intermediate_size": f, "num_experts": e, "num_experts_per_tok": sizes.top_k}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _seconds(work: Callable[[], Any], evicted: Sequence[Path]) -> tuple[float, float]:
    """The least time on the clock, and of the CPUs."""
    samples = []
    for _ in range(_REPEATS):
        for path in evicted:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        wall, cpu = time.perf_counter(), time.process_time()
        result = jax.block_until_ready(work())
        samples.append((time.perf_counter() - wall, time.process_time() - cpu))
        del result
    return tuple(np.min(samples, axis=0))


def _memory(kind: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", choices=MODELS, default="qwen3-30b", help="the sizes; default: %(default)s")
    add("--layers", type=int, default=2, help="default: %(default)s")
    add("--ranks", type=int, default=8, help="default: %(default)s")
    add("--folder", type=Path, help="on the disk to measure; default: the temporary folder")
    _output.add_flag(parser)
    args = parser.parse_args(argv)
    if min(args.layers, args.ranks) < 1 or (args.folder and not args.folder.is_dir()):
        parser.error("expected --layers and --ranks of 1 or more, and a --folder that exists.")
    if jax.device_count() >= args.ranks:
        group = Group(jax.make_mesh((args.ranks,), ("ep",)), "ep", backend="xla")
    else:
        group = Group.local(args.ranks, "ep", backend="xla")
    out, record = _output.Output(args), _output.machine()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        _write(folder, MODELS[args.model], args.layers)
        files = sorted(folder.glob("*.safetensors"))
        size = sum(path.stat().st_size for path in files)

        def load() -> Any:
            return load_layers(folder, group=group)

        # Neither starting the compiler nor the peak of writing the files is the loader's.
        jax.jit(lambda a: a.T + 1)(np.ones((8, 8), np.float32)).block_until_ready()
        Path("/proc/self/clear_refs").write_text("5")
        before = _memory("VmRSS")
        stack = jax.block_until_ready(load())
        extra = _memory("VmHWM") - before - (size if jax.default_backend() == "cpu" else 0)
        del stack
        record |= {"bytes": size, "share_bytes": size // args.layers // args.ranks}
        record["host_bytes"] = extra
        out.show(
            f"{size / 1e9:.1f} GB on {group}. A rank's share of a layer is "
            f"{record['share_bytes'] / 1e6:.0f} MB; the host held {extra / 1e6:.0f} MB more than "
            "the result."
        )
        for where, evicted in ("disk", files), ("cache", []):
            read = _seconds(lambda: [np.fromfile(path, np.uint8) for path in files], evicted)
            loaded = _seconds(load, evicted)
            record[where] = {"read_s": read[0], "load_s": loaded[0], "load_cpu_s": loaded[1]}
            out.show(
                f"From the {where}: reading {size / read[0] / 1e9:.2f} GB/s, loading "
                f"{size / loaded[0] / 1e9:.2f} GB/s ({read[0] / loaded[0]:.0%}), or "
                f"{size / loaded[1] / 1e9:.2f} GB for each CPU second."
            )
    out.finish(record)


if __name__ == "__main__":
    main()
