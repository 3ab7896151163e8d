"""Forms of operators that only the CPU provider has. tests/test_operators.py covers the rest."""

import numpy as np
import pytest

from tests.cases.case import Case, Fixed, integers, normal
from tests.support.backends import open_session
from tests.support.oracle import assert_close

CASES = {
    "Gather-strings": Case("Gather", Fixed(np.array(["a", "é", "ccc"], object)), integers(0, 3, 5)),
    "Conv-4d": Case("Conv", normal(1, 1, 2, 2, 2, 2), Fixed(np.full([1] * 6, 2, "f4")), expect=lambda x, w: 2 * x),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_runs_on_the_cpu_whatever_the_provider(case, backend):
    model, feeds = case.build()
    session = open_session(model, backend)
    assert_close(session.run(None, feeds), case.expected())
    assert session.last_run.cpu_nodes == 1
