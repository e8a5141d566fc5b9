"""Continues a prompt with IBM's Granite MoE model, whose experts are split over the ranks."""

import argparse
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import granite_files
import granite_weights
import jax
from absl import app
from granite_files import DEFAULT_MODEL, Config
from granite_model import Granite
from ranks import make_ranks
from tqdm import tqdm

import jax_ep.launch


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--prompt", default="The capital of France is", help="raw text, with no chat template")
    add("--max_new_tokens", type=int, default=32, help="default: %(default)s")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on CPUs, and otherwise bfloat16",
    )
    add("--ranks", type=int, help="default: one per GPU or process, or else 8")
    add("--model", default=DEFAULT_MODEL, help="a folder or a hub name; default: %(default)s")
    args = parser.parse_args(argv)
    for name in ("max_new_tokens", "ranks"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name} must be 1 or more, found {value}.")
    if not args.prompt:
        parser.error("--prompt is empty. Pass some text to continue.")
    try:
        args.prompt.encode()
    except UnicodeEncodeError as error:
        parser.error(f"--prompt is not valid text at character {error.start}. Pass it as UTF-8.")
    return args


def check_fits(args: argparse.Namespace, prompt: list[int], config: Config) -> None:
    if (args.ranks or 0) > config.num_local_experts:
        raise app.UsageError(
            f"--ranks: expected at most the model's {config.num_local_experts} experts, found "
            f"{args.ranks}."
        )
    if not prompt or max(prompt) >= config.vocab_size:
        raise app.UsageError(
            f"--prompt: expected one or more tokens below the model's {config.vocab_size}, found "
            f"{sorted(prompt)[-1:]}. Check that tokenizer.json is this model's."
        )
    if len(prompt) + args.max_new_tokens > config.max_position_embeddings:
        raise app.UsageError(
            f"Expected at most {config.max_position_embeddings} tokens in all, found {len(prompt)} "
            f"in --prompt and {args.max_new_tokens} in --max_new_tokens. Shorten one."
        )


def report(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr, flush=True)


def write(tokens: Iterable[int], tokenizer: Any) -> list[float]:
    """Prints the text as it comes, and returns the time of each token."""
    ids, times, shown, text = [], [], "", ""

    def show(new: str) -> None:
        if jax.process_index() == 0:
            encoding = sys.stdout.encoding
            print(new.encode(encoding, "replace").decode(encoding), end="", flush=True)

    for token in tokens:
        ids.append(token)
        times.append(time.perf_counter())
        text = tokenizer.decode(ids, skip_special_tokens=False)
        # A token may end in the middle of a character.
        complete = text.rstrip("\N{REPLACEMENT CHARACTER}")
        show(complete[len(shown) :])
        shown = complete
    show(text[len(shown) :] + "\n")
    return times


def run(args: argparse.Namespace) -> None:
    # The small files come first, so that a mistake shows before gigabytes are downloaded.
    folder = granite_files.locate(args.model, "config.json", "generation*.json", "tokenizer.json")
    config, tokenizer = granite_files.read_config(folder), granite_files.read_tokenizer(folder)
    prompt = [int(token) for token in tokenizer.encode(args.prompt).ids]
    check_fits(args, prompt, config)
    ranks = make_ranks(args.ranks)
    dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    report(f"{args.model}: {ranks}, {dtype}")
    folder = granite_files.locate(args.model, "model*.safetensors", "model.safetensors.index.json")
    # GPUs would round float32 to TF32.
    with ranks.group, jax.default_matmul_precision("float32" if dtype == "float32" else None):
        model = Granite(config, granite_weights.load(folder, config, ranks, dtype), ranks)
        report(f"Compiling, and reading {len(prompt)} tokens")
        # On a terminal the text itself shows the progress.
        quiet = sys.stdout.isatty() or jax.process_index() > 0
        most = args.max_new_tokens
        with tqdm(
            model.generate(prompt, most), "Generating", most, unit="token", disable=quiet
        ) as bar:
            times = write(bar, tokenizer)
    # The first two tokens wait for the compiler.
    rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} a second" if len(times) > 2 else ""
    report(
        f"{len(times)} new tokens{rate}" + (", then the text ended" if len(times) < most else "")
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    jax_ep.launch.initialize()  # Joins the other processes, if a launcher started this one.
    try:
        run(args)
    except (app.UsageError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # The reader has all that it wants. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
