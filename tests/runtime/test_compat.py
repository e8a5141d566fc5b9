"""What jax_ep does to JAX, and where it reaches into it."""

import pathlib
import re
import subprocess
import sys

from jax_ep._common import compat

ROOT = pathlib.Path(__file__).parents[2]

_IMPORT = """
import sys, warnings
import jax
from jax.interpreters import ad, batching, partial_eval

def state():
    tables = (ad.primitive_transposes, ad.primitive_jvps, batching.fancy_primitive_batchers,
              partial_eval.dce_rules, partial_eval.custom_partial_eval_rules)
    rules = {(i, p): rule for i, table in enumerate(tables) for p, rule in table.items()}
    return rules, jax.core.ShapedArray.nospec, jax.distributed.initialize

known = [p for m in list(sys.modules.values()) if m.__name__.startswith("jax.")
         for p in list(vars(m).values()) if type(p).__name__ == "Primitive"]
assert len(known) > 100
before = state()
jax.version.__version_info__ = (0, 99, 0)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import jax_ep, jax_ep.launch
after = state()
assert before[1:] == after[1:]
changed = [key for key, rule in after[0].items() if key[1] in known and before[0].get(key) != rule]
assert not changed, changed
print(*(warning.message for warning in caught), sep="\\n")
"""


def test_importing_changes_nothing_in_jax_and_warns_once_of_a_newer_one():
    done = subprocess.run([sys.executable, "-c", _IMPORT], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("jax_ep has been tested up to jax") == 1


def test_the_newest_tested_jax_is_the_one_that_ci_runs():
    pins = re.findall(r"\bjax==(\d+)\.(\d+)\.(\d+)", (ROOT / ".ci/run").read_text())
    assert max(tuple(map(int, pin)) for pin in pins) == compat.NEWEST_TESTED


def test_only_compat_reaches_into_jax():
    private = re.compile(
        r"jax\._src|jaxlib\._[a-z]|\bpartial_eval\b|keepalive|\.lowering_parameters|scheduling_groups|_xla_stream"
    )
    sources = sorted((ROOT / "jax_ep").rglob("*.py"))
    assert [path.name for path in sources if private.search(path.read_text())] == ["compat.py"]
