"""One row for each behaviour of an operator. The tests, the hardware check and the spill check all read them."""

import onnx

from cpu_ep.registry import import_families

CASES = {
    f"{family.__name__.rpartition('.')[2]}/{name}": case
    for family in import_families(__name__)
    for name, case in getattr(family, "CASES", {}).items()
    if case.opset <= onnx.defs.onnx_opset_version()
}
