"""Small `nn.MoE` layers, their references and their meshes."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
import jax_ep.nn
from tests.support import moe_oracle, rigs

HIDDEN, INTERMEDIATE = 8, 6
SIGMOID = {"score": "sigmoid", "scale": 2.5}
ROUNDS = {"capacity_factor": 0.5}


def gpt_oss(gate, up):
    gate, up = jnp.minimum(gate, 0.7), jnp.clip(up, -0.7, 0.7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def gpt_oss_oracle(gate, up):
    gate = np.where(gate.real > 0.7, 0.7, gate)
    up = np.where(abs(up.real) > 0.7, 0.7 * np.sign(up.real), up)
    return gate * moe_oracle.sigmoid(1.702 * gate) * (up + 1)


# The router's settings, the layer's, its options, and the oracle's.
FAMILIES = {
    "deepseek": (
        {"top_k": 3, "groups": 4, "top_groups": 2, **SIGMOID},
        {"selection_bias": True, "shared_intermediate": 4},
        {"capacity_factor": 0.5},
        {},
    ),
    "gpt_oss": (
        {"top_k": 2},
        {"use_bias": True, "gated": gpt_oss},
        {},
        {"activate": gpt_oss_oracle},
    ),
    "llama4": (
        {"top_k": 1, "score": "sigmoid", "normalize": False},
        {"shared_intermediate": 4},
        {"weights_first": True},
        {"weights_first": True},
    ),
    "qwen3_next": ({"top_k": 3}, {"shared_intermediate": 4, "shared_gate": True}, {}, {}),
    "nemotron": (
        {"top_k": 5, **SIGMOID},
        {
            "gated": False,
            "activation": lambda h: jax.nn.relu(h) ** 2,
            "latent": 4,
            "shared_intermediate": 4,
            "selection_bias": True,
        },
        {},
        {"activate": lambda h: np.where(h.real > 0, h**2, 0)},
    ),
}


class Model:
    """A layer with random variables, its input, and the oracle's verdict on its results."""

    def __init__(
        self, group, family, shape=(2, 7), num_experts=8, options=None, routed=(), **settings
    ):
        self.router, layer, own, self.reference = FAMILIES[family]
        self.layer = nnx.eval_shape(
            lambda: jax_ep.nn.MoE(
                HIDDEN,
                INTERMEDIATE,
                num_experts,
                router=jax_ep.Router(**self.router, **dict(routed)),
                group=group,
                rngs=nnx.Rngs(0),
                options=jax_ep.MoEOptions(**own | (options or {})),
                **layer | settings,
            )
        )
        rng = np.random.default_rng(0)
        self.graph, state = nnx.split(self.layer)
        self.state = jax.tree.map(lambda a: rng.normal(0, 0.4, a.shape).astype("f4"), state)
        self.x, self.dy = rng.standard_normal((2, *shape, HIDDEN), "f4")
        self.mask = np.arange(self.x[..., 0].size).reshape(shape) % 5 != 2
        self.x[~self.mask] = np.nan

    def apply(self, state, x, mask, **keywords):
        return nnx.merge(self.graph, state)(x, mask, **keywords)

    def gradients(self, apply=None):
        """A function of (state, x, mask, dy), whose result `verify` takes."""

        def loss(state, x, mask, dy):
            y, stats = (apply or self.apply)(state, x, mask)
            return (y * dy).sum() + stats.balance_loss + stats.z_loss, (y, stats)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    def run(self, apply=None):
        return self.gradients(apply)(self.state, self.x, self.mask, self.dy)

    def verify(self, results, tolerance=2e-5):
        (d_state, dx), (y, stats) = rigs.get(results)

        def reference(primals):
            return moe_oracle.layer(*primals, self.mask, self.router, **self.reference)

        def loss(primals):
            y, _, balance, z = reference(primals)
            return (y * self.dy).sum() + balance + z

        primals = nnx.to_pure_dict(self.state), self.x
        expected, load, balance, z = reference(primals)
        moe_oracle.assert_close(y, expected, tolerance)
        np.testing.assert_array_equal(stats.load, load)
        np.testing.assert_allclose([stats.balance_loss, stats.z_loss], [balance, z], rtol=1e-5)
        assert stats.dropped == 0
        moe_oracle.assert_gradients(loss, primals, (nnx.to_pure_dict(d_state), dx), 5 * tolerance)
        return stats


def small(group, **settings):
    settings = {"router": jax_ep.Router(top_k=2), "rngs": nnx.Rngs(0)} | settings
    return jax_ep.nn.MoE(HIDDEN, INTERMEDIATE, 6, group=group, **settings)


def cpu_group(ranks):
    return jax_ep.Group(jax.make_mesh((ranks,), ("ep",), devices=jax.devices("cpu")[:ranks]), "ep")


def local_group(ranks=2):
    return jax_ep.Group.local(ranks, "ep", backend="xla")


def place(model, mesh, spec):
    """The arguments of `model.gradients()`, with the variables as the layer stores them."""
    specs = model.layer.partition_specs()
    state = jax.tree.map(lambda a, s: rigs.put(a, NamedSharding(mesh, s)), model.state, specs)
    return state, *rigs.put((model.x, model.mask, model.dy), NamedSharding(mesh, spec))


def inside(model, mesh, spec, **options):
    """Applies the model within a shard_map."""
    specs = model.layer.partition_specs()
    return jax.shard_map(
        model.apply, mesh=mesh, in_specs=(specs, spec, spec), out_specs=(spec, P()), **options
    )


def make_mesh(kinds):
    return Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("dp", "ep"), kinds)


def settings(mesh):
    group = jax_ep.Group(mesh, "ep", backend="xla")
    return {"router": jax_ep.Router(top_k=2), "group": group, "fsdp_axis": "dp"}


def factory(mesh, **more):
    given = settings(mesh) | more
    return lambda key: jax_ep.nn.MoE(8, 6, 4, rngs=nnx.Rngs(key), **given)


def cheap(key, shape, dtype):
    """Random numbers are slow to compile."""
    return jnp.full(shape, jax.random.key_data(key)[0], dtype)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        yield from (e for sub in inner for e in equations(sub)) if inner else [equation]
