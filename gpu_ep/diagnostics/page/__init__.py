"""The page that `gpu-ep explain --html` writes: one file, with its data, style and script inside."""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from partitioner import Partition

from ..launches import Launches
from ..launches.wording import notes, summary
from .drawing import draw
from .outline import outline
from .vertices import vertices


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def render_page(title: str, placed: Partition, launches: Launches) -> str:
    """Text from the model is only ever in the JSON, where it cannot close a tag, and is shown as text nodes."""
    graph, report = vertices(placed, launches), placed.report
    groups, layouts = draw(graph, outline(graph))
    data = {
        "title": title,
        "vertices": graph,
        "groups": groups,
        "layouts": layouts,
        "declined": report.declined,
        "rewritten": report.rewritten,
        "removed": report.removed,
        "removedNodes": report.removed_nodes,
        "launches": {
            "total": None if launches.error else launches.total,
            "operators": list(launches.by_operator.items()),
            "leftOut": launches.left_out,
            "summary": summary(launches),
            "notes": list(notes(launches)),
        },
    }
    script = _read("page.js")
    return Template(_read("page.html")).substitute(
        data=json.dumps(data, separators=(",", ":"), default=vars).replace("<", "\\u003c"),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
