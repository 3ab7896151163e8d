"""One row for each behaviour of an operator. The tests, the hardware check and the spill check all read them."""

from . import attention, contrib, elementwise, fused, movement, products, rows, windows

CASES = {
    f"{family.__name__.rpartition('.')[2]}/{name}": case
    for family in (attention, contrib, elementwise, fused, movement, products, rows, windows)
    for name, case in family.CASES.items()
}
