"""No plan serves shapes that it does not hold for: every row of tests/cases, on a walk through shapes."""

import contextlib
import zlib

import pytest

import gpu_ep
from tests.cases import CASES
from tests.support.backends import open_session
from tests.support.fresh_plans import checking_plans, launching_nothing
from tests.support.walks import walk

_MOST_BYTES = 1 << 28  # a walk can reach shapes that broadcast to far more


@pytest.mark.parametrize("name", CASES)
def test_a_plan_equals_one_from_plain_integers(name, device):
    case = CASES[name]
    model, feeds = case.build()
    session = open_session(model, device, gpu_mem_limit=_MOST_BYTES)
    free = [(x.name, axis) for x in session.get_inputs() for axis, size in enumerate(x.shape) if type(size) is not int]
    with checking_plans() as oracle, contextlib.nullcontext() if case.read_backs else launching_nothing():
        session.run(None, feeds)
        for nearby in walk(feeds, free, 10, zlib.crc32(name.encode())):
            try:
                session.run(None, nearby)
            except gpu_ep.Error as error:
                assert isinstance(error, gpu_ep.InvalidArgument) or "out of memory" in str(error)
        session.run(None, feeds)
    assert oracle.checked or not session.last_run.launches
