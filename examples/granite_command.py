"""The flags, the ranks and the error handling that both Granite commands have."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import jax
from absl import app
from granite_config import DEFAULT_MODEL
from ranks import Ranks, make_ranks

import jax_ep.launch
from jax_ep.models import Checkpoint


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Adds the common flags. Every number must be positive."""
    add = parser.add_argument
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on CPUs, and otherwise bfloat16",
    )
    add("--ranks", type=int, help="default: one per GPU or process, or else 8")
    add("--model", default=DEFAULT_MODEL, help="a folder or a hub name; default: %(default)s")
    args = parser.parse_args(argv)
    for name, value in vars(args).items():
        if isinstance(value, int | float) and not 0 < value < float("inf"):
            least = "1 or more" if isinstance(value, int) else "above 0"
            parser.error(f"--{name} must be {least}, found {value}.")
    return args


def report(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def on_ranks(args: argparse.Namespace, checkpoint: Checkpoint) -> Iterator[tuple[Ranks, str]]:
    """Gives the ranks, and the dtype to work in."""
    if (args.ranks or 0) > (experts := checkpoint.architecture.num_experts):
        raise app.UsageError(
            f"--ranks: expected at most the model's {experts} experts, found {args.ranks}."
        )
    ranks = make_ranks(args.ranks)
    dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    report(f"{args.model}: {ranks}, {dtype}")
    # GPUs would round float32 to TF32.
    with ranks.group, jax.default_matmul_precision("float32" if dtype == "float32" else None):
        yield ranks, dtype


def start(run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    jax_ep.launch.initialize()  # Joins the other processes, if a launcher started this one.
    try:
        run(args)
    except BrokenPipeError:  # The reader has all that it wants. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (app.UsageError, FloatingPointError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
