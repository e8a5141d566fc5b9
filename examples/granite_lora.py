"""Fine-tunes Granite's experts on a text file with LoRA, and saves a model for transformers."""

import argparse
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import granite_command as command
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app
from flax import nnx
from granite_config import Config, encode, read_config, read_tokenizer
from granite_model import Weights, load_dense, stacked_logits
from ranks import AXIS
from tqdm import tqdm

from jax_ep.models import Checkpoint, load_layers, save_checkpoint

HELD_OUT_ONE_IN = 10
MOST_HELD_OUT_BATCHES = 4


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a UTF-8 file; its last tenth is held out")
    add("--out", type=Path, required=True, help="a new folder for the fine-tuned model")
    add("--steps", type=int, default=20, help="default: %(default)s")
    add("--batch_size", type=int, default=2, help="windows in a step; default: %(default)s")
    add("--length", type=int, default=128, help="tokens in a window; default: %(default)s")
    add("--lora_rank", type=int, default=4, help="default: %(default)s")
    add("--learning_rate", type=float, default=1e-3, help="default: %(default)s")
    return command.parse(parser, argv)


def check_out(out: Path) -> None:
    """Now, and not when the training is done."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise app.UsageError(f"--out: expected a new folder, found {out} in use. Pass another.")
    parent = next(path for path in out.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise app.UsageError(f"--out: cannot write in {parent}. Pass another folder.")


def read_windows(args: argparse.Namespace, checkpoint: Checkpoint, config: Config) -> Any:
    """Those to train on and those held out, as int32 [count, length + 1]."""
    if args.length > (most := config.max_position_embeddings):
        raise app.UsageError(f"--length: expected at most the model's {most}, found {args.length}.")
    try:
        text = args.text.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise app.UsageError(
            f"--text: expected UTF-8, found something else at byte {error.start} of {args.text}. "
            "Save it as UTF-8."
        ) from error
    ids = np.array(encode(read_tokenizer(checkpoint), text, config, "--text"), np.int32)
    size = args.length + 1
    if len(ids) < HELD_OUT_ONE_IN * size:
        raise app.UsageError(
            f"--text: expected at least {HELD_OUT_ONE_IN * size} tokens, found {len(ids)} in "
            f"{args.text}. Pass a longer file, or a smaller --length."
        )
    parts = np.split(ids, [len(ids) - len(ids) // HELD_OUT_ONE_IN])
    return [part[: len(part) // size * size].reshape(-1, size) for part in parts]


def run(args: argparse.Namespace) -> None:
    args.out = args.out.expanduser()
    check_out(args.out)
    checkpoint = Checkpoint(args.model)
    config = read_config(checkpoint)
    training, held_out = read_windows(args, checkpoint, config)
    with command.on_ranks(args, checkpoint) as (ranks, dtype):
        dense = load_dense(checkpoint, config, ranks, dtype)
        dense["blocks"] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *dense["blocks"])
        moe = load_layers(checkpoint, group=ranks.group, param_dtype=dtype)
        keys = jax.random.split(jax.random.key(0), len(checkpoint.moe_layers))
        nnx.vmap(lambda layer, key: layer.add_lora(args.lora_rank, rngs=nnx.Rngs(key)))(moe, keys)
        graph, (lora, frozen) = nnx.graphdef(moe), nnx.state(moe, nnx.LoRAParam, ...)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
        state = optimizer.init(lora)
        # If they came out of a step placed otherwise than they went in, it would compile twice.
        by_expert = jax.NamedSharding(ranks.mesh, jax.P(None, AXIS))
        places = jax.tree.map(lambda a: by_expert if a.ndim else ranks.whole, (lora, state))
        lora, state = jax.device_put((lora, state), places)

        @jax.jit
        def losses(lora: Any, frozen: Any, dense: Weights, ids: jax.Array) -> jax.Array:
            logits = stacked_logits(config, dense, nnx.merge(graph, lora, frozen), ids[:, :-1])
            each = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean(-1)
            return jax.lax.with_sharding_constraint(each, ranks.whole)

        # The frozen weights are arguments, since jit would copy constants into the program.
        @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(*places, ranks.whole))
        def step(lora: Any, state: Any, *rest: Any) -> Any:
            loss, grads = jax.value_and_grad(lambda lora: losses(lora, *rest).mean())(lora)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(lora, updates), state, loss

        def checked(loss: Any) -> float:
            loss = float(np.mean(loss))
            ranks.group.check()  # An exchange that failed gives NaN. This raises its cause.
            if not np.isfinite(loss):
                raise FloatingPointError("The loss is not finite. Lower --learning_rate.")
            return loss

        def evaluate(when: str) -> None:
            size = min(args.batch_size, len(held_out))
            count = min(len(held_out) // size, MOST_HELD_OUT_BATCHES)
            batches = held_out[: count * size].reshape(count, size, -1)
            loss = checked([np.asarray(losses(lora, frozen, dense, ids)) for ids in batches])
            if jax.process_index() == 0:
                print(f"{when}: held-out loss {loss:.4f}", flush=True)

        evaluate("before")
        rng = np.random.default_rng(0)
        with tqdm(range(args.steps), "Training", disable=jax.process_index() > 0) as bar:
            for _ in bar:
                ids = rng.choice(training, args.batch_size)
                lora, state, loss = step(lora, state, frozen, dense, ids)
                bar.set_postfix(loss=checked(np.asarray(loss)))
        evaluate("after")
        save_checkpoint(checkpoint, args.out, nnx.merge(graph, lora, frozen))
    command.report(f"Saved {args.out}")


def main(argv: Sequence[str] | None = None) -> None:
    command.start(run, parse(argv))


if __name__ == "__main__":
    main()
