"""What joins a chain through views, gathers and pads. tests/cases has the rows that check the results."""

import numpy as np
import pytest

import gpu_ep
from tests.cases import CASES
from tests.cases.case import Case, integers, normal
from tests.support.backends import explain, open_session
from tests.support.indexing import END, assign


def operators(case):
    return [node.op for node in explain(case.build()[0]).nodes]


@pytest.mark.parametrize(
    "name",
    [
        "uneven-line",
        "line-with-a-repeat",
        "line-across-zero",
        "index-from-data",
        "grid-wider-than-its-lines",
        "columns-swapped",
        "range-from-the-end",
        "with-a-reduction",
        "selected-twice",
        "selected-unevenly",
    ],
)
def test_a_scatter_that_only_looks_like_an_assignment_stays(name):
    assert {"ScatterElements", "ScatterND"} & set(operators(CASES[f"assignments/{name}"]))


def test_an_assignment_needs_no_indices():
    assert not {"ScatterND", "Where", "Equal"} & set(operators(CASES["assignments/every-other-column"]))


def first_of_those_gathered(g, x, indices):
    return g.Neg(g.Slice(g.Gather(x, indices), [0], [1]))


def first_quotient(g, x, y):
    return g.Neg(g.Slice(g.Div(x, y), [0], [1]))


def stencil(g, x):
    y = g.Exp(x)
    return g.Sum(*[g.Slice(y, [start], [start - 2 or END]) for start in range(3)])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(first_of_those_gathered, normal(4), integers(0, 4, 3)), "bad data in the rest"),
        (Case(first_quotient, integers(1, 4, 3), integers(1, 4, 3)), "bad data in the rest"),
        (Case(stencil, normal(9)), "too many places"),
    ],
)
def test_a_term_is_declined_with_its_reason(case, reason):
    (declined,) = explain(case.build()[0]).declined
    assert declined.fusion == "indexed chain" and reason in declined.reason


def test_costly_work_is_not_repeated_for_each_reader_of_a_broadcast():
    case = Case(lambda g, x, angles: g.Mul(x, g.Unsqueeze(g.Sin(angles), [1])), normal(2, 3, 8), normal(2, 8))
    assert operators(case) == ["Sin", "Unsqueeze", "Mul"]


def test_a_bad_index_names_its_own_node(device):
    model, feeds = CASES["indexed_chains/embedding"].build()
    with pytest.raises(gpu_ep.InvalidArgument, match=r"\(Gather\): index 9 is out of bounds for an axis of size 9"):
        open_session(model, device).run(None, feeds | {"x1": np.full((2, 5), 9)})


@pytest.mark.parametrize("index", [7, -8])
def test_an_assignment_out_of_range_is_an_error(index, backend):
    model, feeds = Case(lambda g, x, v: assign(g, x, [slice(None), index], v), normal(5, 7), normal(5, 1)).build()
    with pytest.raises(gpu_ep.InvalidArgument, match=f"index {index} is out of bounds for an axis of size 7"):
        open_session(model, backend).run(None, feeds)


def test_a_mask_is_counted_once_only_where_its_shape_is_proven():
    assert operators(CASES["assignments/by-a-mask"]).count("NonZero") == 1
    assert operators(CASES["assignments/by-a-mask-of-unproven-shape"]).count("NonZero") == 2


def test_a_mask_beyond_the_data_is_an_index_out_of_range(device):
    model, feeds = CASES["assignments/by-a-mask-of-unproven-shape"].build()
    with pytest.raises(gpu_ep.InvalidArgument, match="out of bounds for an axis of size 1"):
        open_session(model, device).run(None, feeds | {"x1": normal(1, 7)})


def test_work_on_shapes_alone_joins_no_chain_that_each_run_needs():
    def build(g, x):
        table = g.Sin(g.Cast(g.Range(0, g.Size(x), 1), to=1))
        return [g.Softmax(table), g.Add(x, table)]

    assert "SharedElementwise" not in operators(Case(build, normal(300)))
