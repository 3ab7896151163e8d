"""`gpu-ep optimize`: saves the rewrites that ONNX Runtime can run too."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter

from partitioner import save

from .loading import check_dim_names, model_path, require_no_gpu_flags
from .tables import print_table


def optimize(arguments: Namespace) -> None:
    require_no_gpu_flags(arguments, "are not saved; give them when the model is run")
    path = model_path(arguments.model)
    model, signature, before = save.optimize(path, dict(arguments.dim), not arguments.no_optimize)
    check_dim_names(arguments, signature.symbols)
    save.save(model, arguments.output, path)
    after = Counter(node.op_type for node in model.graph)
    if arguments.json:
        print(json.dumps({"output": arguments.output, "before": before, "after": after}, indent=2))
        return
    changed = sorted(name for name in {*before, *after} if before[name] != after[name])
    rows = [(name, before[name], after[name]) for name in changed] + [("all nodes", before.total(), after.total())]
    print_table(("operator", "before", "after"), (tuple(map(str, row)) for row in rows))
    print(f"Saved {arguments.output}")
