"""Continues a prompt with IBM's Granite MoE model, whose experts are split over the ranks."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import granite_command as command
import jax
from absl import app
from granite_config import Config, encode, read_config, read_tokenizer
from granite_model import Granite
from tqdm import tqdm

from jax_ep.models import Checkpoint


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--prompt", default="The capital of France is", help="raw text, with no chat template")
    add("--max_new_tokens", type=int, default=32, help="default: %(default)s")
    args = command.parse(parser, argv)
    if not args.prompt:
        parser.error("--prompt is empty. Pass some text to continue.")
    try:
        args.prompt.encode()
    except UnicodeEncodeError as error:
        parser.error(f"--prompt is not valid text at character {error.start}. Pass it as UTF-8.")
    return args


def check_fits(args: argparse.Namespace, prompt: list[int], config: Config) -> None:
    if not prompt:
        raise app.UsageError("--prompt: expected one or more tokens, found none. Pass more text.")
    if len(prompt) + args.max_new_tokens > config.max_position_embeddings:
        raise app.UsageError(
            f"Expected at most {config.max_position_embeddings} tokens in all, found {len(prompt)} "
            f"in --prompt and {args.max_new_tokens} in --max_new_tokens. Shorten one."
        )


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
    checkpoint = Checkpoint(args.model)
    config, tokenizer = read_config(checkpoint), read_tokenizer(checkpoint)
    prompt = encode(tokenizer, args.prompt, config, "--prompt")
    check_fits(args, prompt, config)
    with command.on_ranks(args, checkpoint) as (ranks, dtype):
        model = Granite(checkpoint, ranks, dtype)
        command.report(f"Compiling, and reading {len(prompt)} tokens")
        # On a terminal the text itself shows the progress.
        quiet = sys.stdout.isatty() or jax.process_index() > 0
        most = args.max_new_tokens
        with tqdm(
            model.generate(prompt, most), "Generating", most, unit="token", disable=quiet
        ) as bar:
            times = write(bar, tokenizer)
    # The first two tokens wait for the compiler.
    rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} a second" if len(times) > 2 else ""
    command.report(
        f"{len(times)} new tokens{rate}" + (", then the text ended" if len(times) < most else "")
    )


def main(argv: Sequence[str] | None = None) -> None:
    command.start(run, parse(argv))


if __name__ == "__main__":
    main()
