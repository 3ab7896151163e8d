"""docs/operators.md."""

import onnx

from bench.operators import PAGE, page
from tests.support.marks import needs_opset_29


@needs_opset_29
def test_is_current():
    assert PAGE.read_text() == page(), "run `python -m bench.operators`"


def test_lists_every_standard_operator_but_gradient():
    text = page()
    assert {schema.name for schema in onnx.defs.get_all_schemas() if f"| {schema.name} |" not in text} == {"Gradient"}
