"""Finds under which conditions each node is needed. It runs only if they hold, so an untaken branch costs nothing.

They follow from who reads what, so they stay right whatever the rewrites and fusions have done to a branch.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from ..nodes import is_choice, present_inputs

Guard = tuple[tuple[ir.Value, bool], ...]  # conditions, outermost first, and the value that each must have


def guarded_nodes(graph: ir.Graph) -> dict[ir.Node, Guard]:
    """In an order in which each node comes after its conditions, too."""
    if not any(map(is_choice, graph)):
        return dict.fromkeys(graph, ())
    guards: dict[ir.Node | None, Guard] = {value.producer(): () for value in graph.outputs}
    for node in reversed(graph):
        if node not in guards:  # nothing needs it
            continue
        for index, value in present_inputs(node):
            guard = guards[node]
            if index and is_choice(node) and (condition := node.inputs[0]):
                guard = (*guard, (condition, index == 1))
            # Not only a common start: the results of one If may be needed under different conditions.
            guards[value.producer()] = tuple(step for step in guards.get(value.producer(), guard) if step in guard)

    ordered: dict[ir.Node, Guard] = {}
    waiting, pending = defaultdict[ir.Node, list[ir.Node]](list), list(reversed(graph))
    while pending:
        guard = guards.get(node := pending.pop(), ())
        producers = (value.producer() for value in (*node.inputs, *dict(guard)) if value)
        if missing := next((each for each in producers if each is not None and each not in ordered), None):
            waiting[missing].append(node)
        else:
            ordered[node] = guard
            pending += reversed(waiting.pop(node, []))
    return ordered
