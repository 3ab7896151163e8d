"""Random tree ensembles, as the attributes of ai.onnx.ml's operators."""

from collections import defaultdict

import numpy as np

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
FEATURES = 5


def samples(rows, dtype="float32"):
    """Whole numbers, like the thresholds, so that they are often equal. Some are missing."""
    values = [-2, -1, 0, 1, 2, np.nan if np.dtype(dtype).kind == "f" else 3]
    return np.random.default_rng(rows).choice(values, (rows, FEATURES)).astype(dtype)


def by_ids(prefix, targets_of, trees=7, weights=(-1, 1)):
    """`targets_of(tree, node)` lists the targets of a leaf. The last tree is a single leaf."""
    random, lists = np.random.default_rng(trees), defaultdict(list)

    def add(stem, **values):
        for name, value in values.items():
            lists[stem + name].append(value)

    for tree in range(trees):
        waiting, count = [(0, 0)], 1
        for node, depth in waiting:
            leaf = tree == trees - 1 or random.random() < depth / 5
            add("nodes_", treeids=tree, nodeids=node, featureids=int(random.integers(FEATURES)))
            add("nodes_", modes="LEAF" if leaf else MODES[random.integers(6)], values=float(random.integers(-1, 2)))
            add("nodes_", missing_value_tracks_true=int(random.integers(2)))
            add("nodes_", truenodeids=0 if leaf else count, falsenodeids=0 if leaf else count + 1)
            for target in targets_of(tree, node) if leaf else ():
                add(prefix, treeids=tree, nodeids=node, ids=target, weights=random.uniform(*weights))
            if not leaf:
                waiting += [(count, depth + 1), (count + 1, depth + 1)]
                count += 2
    return dict(lists)


def by_position(dtype):
    """Two trees for two targets, with tests of membership."""
    return {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 3, 4],
        "nodes_modes": np.uint8([0, 6, 3, 6, 5]),
        "nodes_splits": np.array([0, 0, -1, 0, 1], dtype),
        "nodes_missing_value_tracks_true": [1, 0, 0, 1, 0],
        "nodes_truenodeids": [1, 0, 2, 4, 5],
        "nodes_trueleafs": [0, 1, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 4, 6],
        "nodes_falseleafs": [0, 1, 1, 0, 1],
        "membership_values": np.array([-2, 0, 1, np.nan, 2, np.nan], dtype),
        "leaf_targetids": [0, 1, 0, 1, 1, 0, 1],
        "leaf_weights": np.array([1.5, -2, 3, 0.25, 5, -6, 7], dtype),
    }
