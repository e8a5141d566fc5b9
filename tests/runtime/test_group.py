"""A group's life: choosing a backend, identity, closing and exit."""

import copy
import functools
import os
import pathlib
import subprocess
import sys
import textwrap

import jax
import numpy as np
from absl.testing import parameterized
from flax import linen, nnx
from jax.sharding import Mesh

import jax_ep
from tests.support import contract, oracle, rigs

SMALL = {"heap_bytes": 2**20}


def _python(script, **environment):
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(script)],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )


@rigs.on()
class GroupTest(parameterized.TestCase):
    def test_size_and_backend(self):
        group = self.rig.group()
        self.assertEqual((group.size, group.backend), (self.rig.ranks(), self.rig.backend))

    def test_groups_hash_and_compare_by_identity(self):
        ranks = self.rig.ranks()
        with self.rig.new_group(ranks, **SMALL) as a, self.rig.new_group(ranks, **SMALL) as b:
            self.assertNotEqual(a, b)
            names = {a: "a", b: "b"}
        self.assertEqual((names[a], names[b]), ("a", "b"))

    def test_flax_modules_can_hold_a_group(self):
        inputs = x, ids, weights = contract.layer_inputs(self.rig.ranks())
        rig, group = self.rig, self.rig.group()

        def apply(module, *args):
            return rig.spmd(module.group, functools.partial(contract.layer, module.group))(*args)

        class Nnx(nnx.Module):
            def __init__(self):
                self.group = group

        class Linen(linen.Module):
            group: jax_ep.Group
            __call__ = apply

        clone = copy.deepcopy(nnx.clone(Nnx()))
        self.assertIs(clone.group, group)
        expected = oracle.layer(contract.layer_routes(ids), x, weights)
        for program in (
            functools.partial(nnx.jit(apply), clone),
            jax.jit(functools.partial(Linen(group).clone().apply, {})),
        ):
            contract.assert_close(rig.call(group, program, *inputs), expected)

    def test_closing_twice_leaves_other_groups_working(self):
        survivor = self.rig.group()
        group = self.rig.new_group(survivor.size, timeout=30.5, **SMALL)
        group.close()
        group.close()
        contract.Exchange(contract.random_ids(group.size), alignment=4).check(self.rig, survivor)

    def test_an_exception_passes_through_the_context_and_closes_the_group(self):
        with self.assertRaises(KeyError), self.rig.new_group(self.rig.ranks(), **SMALL) as group:
            raise KeyError
        with self.assertRaisesRegex(ValueError, "closed"):
            self.rig.run(group, contract.layer, *contract.layer_inputs(group.size))

    def test_clean_exit_with_an_open_group_and_work_in_flight(self):
        if jax.process_count() > 1:
            self.skipTest("the child would join this job")
        done = _python(f"""
            import functools, jax
            from tests import conftest
            from tests.support import contract, rigs
            (rig,) = [rig for rig in rigs.REGISTRY if rig.name == {self.rig.name!r}]
            group = rig.new_group(rig.ranks(2))
            program = jax.jit(rig.spmd(group, functools.partial(contract.layer, group)))
            print(program(*rig.put(group, contract.layer_inputs(group.size))).shape[0])
        """)
        self.assertEqual((done.returncode, done.stdout), (0, f"{self.rig.ranks(2)}\n"), done.stderr)
        self.assertNotIn("Traceback", done.stderr)


@rigs.on(lambda rig: rig.platform == "cuda")
class BackendOnGpusTest(parameterized.TestCase):
    def test_auto_chooses_the_kernels(self):
        if self.rig.on_mesh:
            group = jax_ep.Group(self.rig.mesh(self.rig.ranks()), rigs.AXIS, **SMALL)
        else:
            group = jax_ep.Group.local(2, rigs.AXIS, **SMALL)
        with group:
            self.assertEqual(group.backend, "cuda")


class BackendOnCpusTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.mesh = Mesh(np.array(jax.devices("cpu")), ("ep",))

    def test_auto_chooses_xla_without_a_warning(self):
        with jax_ep.Group(self.mesh, "ep") as group:
            self.assertEqual(group.backend, "xla")

    def test_cuda_is_refused(self):
        with self.assertRaisesRegex((RuntimeError, ValueError), "GPU"):
            jax_ep.Group(self.mesh, "ep", backend="cuda")

    def test_runs_with_no_gpu_and_no_compiler(self):
        script = """
            import jax, jax_ep, numpy as np
            group = jax_ep.Group.local(2, "ep")
            def layer(x, ids):
                return jax_ep.combine(*jax_ep.dispatch(x, ids, group=group, num_experts=2))
            x, ids = np.float32([[[3]], [[5]]]), np.int32([[[1, 0]], [[0, -1]]])
            print(group.backend, jax.jit(jax.vmap(layer, axis_name="ep"))(x, ids).ravel().tolist())
        """
        done = _python(script, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", PATH="")
        self.assertEqual(done.stdout, "xla [6.0, 5.0]\n", done.stderr)
