"""Whole programs in ordinary style. The reference is the same text, with NumPy's and SciPy's own imports."""

import re
from pathlib import Path

import numpy as np
import pytest

from gradwire._trace.trees import flatten
from tests.support.samples import normal

HERE, STEP = Path(__file__).parent, 1e-6
EXAMPLES = [HERE.parents[1] / f"examples/{name}.py" for name in ("bundle_adjustment", "smoke")]
PROGRAMS = [*sorted(HERE.glob("programs/*.py")), *EXAMPLES]


def loaded(source):
    exec(source, module := {"__name__": "program"})
    return module


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_runs_with_only_its_imports_changed(target, path):
    source, rng = path.read_text(), np.random.default_rng(0)
    plain = loaded(re.sub(r"^(import|from) gradwire\.", r"\1 ", source, flags=re.MULTILINE))
    assert plain["np"] is np
    params, *data = plain["problem"](rng)
    held = [target.client.hold(each) if isinstance(each, np.ndarray) else each for each in data]
    value, gradient = target.client.value_and_grad(loaded(source)["loss"])(params, *held)
    assert value == pytest.approx(plain["loss"](params, *data), rel=1e-11)

    leaves, structure = flatten(params)
    for number, leaf_gradient in [*enumerate(flatten(gradient)[0])] * 3:
        change = normal(rng, leaf_gradient.shape, leaf_gradient.dtype)
        ahead, behind = (
            plain["loss"](
                structure.build([x + step * change if n == number else x for n, x in enumerate(leaves)]), *data
            )
            for step in (STEP, -STEP)
        )
        assert np.vdot(leaf_gradient, change).real == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5, abs=1e-8)
