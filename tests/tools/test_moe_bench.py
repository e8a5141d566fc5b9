"""The layer's benchmark runs, and notices wrong results."""

import numpy as np
import pytest

from jax_ep.bench import _layers, layer


@pytest.mark.once
def test_every_row_is_checked(capsys):
    flags = "--ranks 2 --tokens 8 --hidden 8 --experts 4 --slots 2 --shared 4 --dtype f32"
    assert layer.main([*flags.split(), "--capacity-factor", "1.5"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    # All 32 slots go to one rank, which has 24 rows in the first round.
    assert (rows["layer"][3], rows["total-skew"][2]) == ("1", "2")
    assert float(rows["layer"][4]) < 4e-3 and float(rows["total-skew"][3]) < 4e-3


def test_one_wrong_value_is_an_error():
    right = np.array([1.0, -4.0]), np.ones(2)
    assert _layers.error((np.array([2.0, -4.0]), np.ones(2)), right) == 0.25
    assert not _layers.error((right[0], np.array([1, np.nan])), right) < 1


@pytest.mark.parametrize("flags", ["--capacity-factor 0", "--sms 4", "--layer 1"])
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit):
        layer.main(flags.split())
    assert f"error: {flags.split()[0]}" in capsys.readouterr().err
