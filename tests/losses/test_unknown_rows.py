"""A nuisance that is known for some rows only."""

import numpy as np
import pytest
import torch
from penalty_cases import ROWS, assert_same, draw, step

from circe_torch import CIRCE, AutoWeight
from circe_torch.testing import split_kci

KNOWN = torch.arange(ROWS) % 3 > 0


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("in_fit", [False, True])
def test_unknown_rows_are_as_good_as_absent(make, labels, in_fit):
    a, _, b, c = draw(labels=labels)
    partial = (
        np.where(KNOWN, np.array(["u", "v"])[b], None) if labels else b.where(KNOWN, torch.nan)
    )
    whole = make().fit(partial[KNOWN.numpy()], given=c[KNOWN])
    penalty = make().fit(partial, given=c) if in_fit else whole
    value, gradient = step(penalty, a, partial, c)
    assert_same((value, gradient[KNOWN]), step(whole, a[KNOWN], partial[KNOWN.numpy()], c[KNOWN]))
    assert not gradient[~KNOWN].any()
    assert ("unknown in 64 rows" in repr(penalty)) == in_fit


def test_in_a_compiled_graph_they_add_nothing():
    tied, free, b, c = draw()
    torch.compiler.reset()
    penalty = torch.compile(CIRCE().fit(b, given=c), backend="eager", fullgraph=True)
    partial = b.where(KNOWN, torch.nan)
    assert penalty(tied, partial, given=c) > 0.1 > 3 * penalty(free, partial, given=c).abs()


@pytest.mark.parametrize("labels", [False, True])
def test_autoweight_pushes_on_the_known_rows_only(labels):
    a, _, b, c = draw(labels=labels)
    partial = b.float().where(KNOWN, torch.nan)
    penalty = AutoWeight(CIRCE()).fit(partial, given=c)
    assert not step(penalty, a, partial * torch.nan, c)[1].any()
    for _ in range(30):
        _, gradient = step(penalty, a, partial, c)
    assert gradient[KNOWN].all()
    assert not gradient[~KNOWN].any()
    assert penalty.dependence > 0.8


def test_the_tests_still_refuse_them():
    a, _, b, c = draw()
    with pytest.raises(ValueError, match="nuisance holds NaN in row 0"):
        split_kci(a, b.where(KNOWN, torch.nan), given=c)
