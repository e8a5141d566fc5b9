import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

import jax_ep

FAMILIES = Path(__file__).parents[1] / "data" / "families"
NAMES = sorted(path.name for path in FAMILIES.iterdir())
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@functools.cache
def group(ranks=3):
    return jax_ep.Group(Mesh(np.array(jax.devices()[:ranks]), ("ep",)), "ep", backend="xla")


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


def copy(name, tmp_path, **config):
    folder = shutil.copytree(FAMILIES / name, tmp_path / name)
    edit(folder / "config.json", **config)
    return folder


def edit(path, **changes):
    """`...` removes a key."""
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not ...}))


def rewrite(folder, tensors, file_of=None):
    """Replaces the weights, with an index if `file_of` maps names to files."""
    (folder / SINGLE).unlink()
    files = {name: file_of(name) if file_of else SINGLE for name in tensors}
    for file in set(files.values()):
        own = {name: np.asarray(tensors[name], order="C") for name in files if files[name] == file}
        safetensors.numpy.save_file(own, folder / file, {"format": "pt"})
    if file_of:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def by_expert(name):
    expert = name.partition("layers.1.mlp.experts.")[2][:1]
    return f"expert{expert}.safetensors" if expert else "rest.safetensors"


def run(layer, x, **options):
    with jax.default_matmul_precision("float32"):
        return np.asarray(jax.jit(lambda layer, x: layer(x, **options)[0])(layer, x))


def assert_same(found, expected):
    assert found
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor, expected[name], name, strict=True)


def recorded(folder):
    with np.load(folder / "block.npz") as block:
        return block["x"], block["y"]
