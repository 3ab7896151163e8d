"""`gpu-ep explain --html`, in a real browser."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest

from gpu_ep.cli.main import main
from gpu_ep.diagnostics.page.outline import MOST_IN_VIEW, Group, find_repeats, outline
from gpu_ep.diagnostics.page.vertices import Vertex
from tests.support.builder import Graph
from tests.support.networks import encoder

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = """</script><img src=x onerror="window.attacked=1"><!--<script>"'`${x}$style\\\u2028&amp;"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def open_page(browser, tmp_path):
    """Every test also checks that its page logs no error and asks for no other file."""
    page, complaints, requests = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.set_default_timeout(10_000)
    model_file, html = tmp_path / "model.onnx", tmp_path / "page.html"

    def explain(model, *flags, width=1280):
        page.set_viewport_size({"width": width, "height": 720})
        model_file.write_bytes(model)
        assert main(["explain", str(model_file), "--html", str(html), *flags]) == 0
        page.goto(html.as_uri())
        return page

    yield explain
    page.close()
    assert (complaints, set(requests)) == ([], {html.as_uri()})


@pytest.fixture(params=[(1280, "pointer"), (390, "pointer"), (1280, "keyboard")], ids=str)
def user(request, open_page):
    return User(open_page, *request.param)


class User:
    """Has a screen of some width, and either a pointer or a keyboard."""

    def __init__(self, open_page, width, tool):
        self._open_page, self.width, self.has_pointer = open_page, width, tool == "pointer"

    def open(self, model, *flags):
        self.page = self._open_page(model, *flags, width=self.width)
        return self.page

    def press(self, target):
        if self.has_pointer:
            return target.click()
        is_ahead = "x => !(x.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_FOLLOWING)"
        key = "Tab" if target.evaluate(is_ahead) else "Shift+Tab"
        for _ in range(80):
            if has_focus(target):
                return self.page.keyboard.press("Enter")
            self.page.keyboard.press(key)
        pytest.fail(f"Tab does not reach {target}")

    def search(self, text):
        if self.has_pointer:
            self.page.click("#search")
        elif not has_focus(self.page.locator("#search")):
            self.page.keyboard.press("/")
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(text)
        return self.page.locator("#list .row")


def has_focus(target):
    return target.evaluate("x => x === document.activeElement")


def is_in_sight(target):
    """Two opposite corners are on the screen, and nothing covers or clips them."""
    return target.evaluate("""x => {
        const box = x.getBoundingClientRect();
        const corners = [[box.left + 4, box.top + 4], [box.right - 4, box.bottom - 4]];
        return corners.every(corner => x.contains(document.elementFromPoint(...corner)));
    }""")


def layers(count):
    g = Graph()
    x = g.input("x", [8, 250])
    for _ in range(count):
        x = g.Add(x, g.Softmax(g.Relu(g.Neg(g.LogSoftmax(x)))))
    return g.model(x)


def test_a_repeated_block_is_one_card_that_opens(open_page):
    page = open_page(layers(5), "--cpu", "Neg")
    (card,) = page.locator(".box").all()
    assert "5 \N{MULTIPLICATION SIGN} block" in card.inner_text() and "10 copies" in card.inner_text()
    card.click()
    assert page.locator(".box.copy small").all_inner_texts() == ["8 kB, float32[8, 250]"] * 2
    colours = {
        page.locator(f".box.{kind}").first.evaluate("box => getComputedStyle(box).backgroundColor")
        for kind in ("gpu", "cpu", "copy")
    }
    assert len(colours) == 3

    first = page.locator(".box.cpu").inner_text()
    page.get_by_label("Block").fill("4")
    page.keyboard.press("Enter")
    assert page.locator(".box.cpu").inner_text() != first
    page.locator(".box.copy").first.click()
    assert "kept there by --cpu Neg" in page.inner_text("#details") and "drop --cpu Neg" in page.inner_text("#details")
    page.keyboard.press("Escape")
    assert page.locator(".box.repeat.selected").count() == 1


def test_a_copy_lies_between_its_maker_and_its_readers_only(open_page):
    g = Graph()
    x = g.Softmax(g.input("x", ["n", 4]), name="maker")
    page = open_page(g.model(g.Neg(x, name="host"), g.Relu(x, name="device")), "--cpu", "Neg")
    page.locator("#list .row").click()
    assert page.locator("#details button").all_inner_texts() == ["Softmax maker", "Neg host"]
    assert "16 B \N{MULTIPLICATION SIGN} n, float32[n, 4]" in page.inner_text("#details")


def test_fusions_made_and_declined_and_a_reason_for_each_node(open_page, capsys):
    page = open_page(encoder(), "--cpu", "Softmax", "--json")
    report = json.loads(capsys.readouterr().out)
    fused = [node for node in report["nodes"] if len(node["sources"]) > 1]
    page.get_by_role("button", name=f"Fused {len(fused)}").click()
    page.locator("summary").first.click()
    page.locator("details .row").first.click()
    node = next(node for node in fused if node["name"] == page.inner_text("#details p"))
    assert all(text in page.inner_text("#details") for text in (node["reason"], *node["sources"]))

    page.get_by_role("button", name=f"Declined {len(report['declined'])}").click()
    assert all(each["reason"] in page.inner_text("#list") for each in report["declined"]) and report["declined"]
    page.fill("#search", node["sources"][0].upper())
    assert node["name"] in page.inner_text("#list") and page.locator(".box.found").count()


def test_names_stay_text(open_page):
    g = Graph()
    x = g.input(HOSTILE, [HOSTILE, 4])
    for index in range(12):
        x = getattr(g, ("Softmax", "Neg")[index % 2])(x, name=f"{HOSTILE}/{index}")
    x = g.Relu(g.Abs(g.Identity(x, name=f"{HOSTILE}/removed"), name="__proto__"), name="constructor")
    page = open_page(
        g.model(g.branch(g.input(f"{HOSTILE}?", [], "bool"), lambda b: b.Neg(x), lambda b: x)), "--cpu", "Neg"
    )
    assert page.locator(".port.input").first.text_content() == HOSTILE
    assert HOSTILE in page.get_attribute(".box.then", "title")
    page.get_by_role("button", name="Launches").click()
    assert f"'{HOSTILE}?'" in page.text_content("#list")
    page.fill("#search", "<img")
    for row in (rows := page.locator("#list .row").all())[:4] + rows[-1:]:
        row.click()
        assert HOSTILE in page.text_content("#details")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.attacked") is None


def test_six_thousand_nodes_with_no_pattern(open_page):
    g, random = Graph(), np.random.default_rng(0)
    values = [g.input("x", [4, 4])]
    for index, op in enumerate(random.choice(["Relu", "Neg", "Softmax", "Tanh", "Add", "Mul", "MatMul"], 6000)):
        others = [values[-random.integers(1, min(len(values), 30) + 1)]] if op in ("Add", "Mul", "MatMul") else []
        values.append(getattr(g, op)(values[-1], *others, name=f"n{index}."))
    page = open_page(g.model(values[-1]), "--no-optimize", "--cpu", "Tanh")
    page.fill("#search", "n")
    assert page.locator("*").count() < 1000
    page.fill("#search", "n4321.")
    page.keyboard.press("Enter")
    assert page.locator("#boxes .box.selected:not(.group)").count() == 1 and page.locator("*").count() < 1000


CONTROL = """
<ir_version: 10, opset_import: ["" : 18]>
control (float[1, 8, 9, 9] x, float[8, 8, 3, 3] w, int64 n, bool flag) => (float[1, 8, 7, 7] y) {
    [conv] convolved = Conv(x, w)
    looped = Loop(n, , convolved) <body = g (int64 i, bool go, float[1, 8, 7, 7] a) => (bool on, float[1, 8, 7, 7] c) {
        on = Identity(go)
        [inner] b = Softmax(a)
        [slow] c = Neg(b)
    }>
    y = If(flag) <
        then_branch = yes () => (float[1, 8, 7, 7] p) { [taken] p = Relu(looped) },
        else_branch = no () => (float[1, 8, 7, 7] q) { q = Abs(looped) }
    >
}
"""


def test_loop_bodies_branches_and_channels_last_nodes(open_page):
    page = open_page(onnx.parser.parse_model(CONTROL).SerializeToString(), "--cpu", "Neg")
    assert all(page.locator(".box.gpu", has_text=text).count() for text in ("Conv", "Transpose", "Loop", "If"))
    assert "Relu" in page.inner_text(".box.then") and "Abs" in page.inner_text(".box.else")
    page.locator(".box.body").click()
    assert page.locator(".box.copy").count() == 2 and "slow" in page.inner_text(".box.cpu")
    page.locator(".box.gpu", has_text="inner").click()
    assert page.locator("#details button").first.inner_text().startswith("Loop")


def twin_branches():
    """Each If's branches have the same operators, as two layers would."""

    def work(b, x):
        return b.Softmax(b.Neg(b.LogSoftmax(b.Relu(b.Softmax(x)))))

    g = Graph()
    x, inner = g.input("x", [4, 4]), g.input("inner", [], "bool")
    early = g.LogSoftmax(x, name="early")  # which only a branch reads
    y = g.Softmax(x, name="always")
    nested = lambda b: b.branch(inner, lambda c: work(c, y), lambda c: work(c, early))  # noqa: E731
    return g.model(g.branch(g.input("outer", [], "bool"), nested, lambda b: work(b, y)))


def test_branches_are_drawn_and_named_as_branches(user):
    page = user.open(twin_branches(), "--no-optimize")
    for condition, side in (("outer", "then"), ("inner", "else")):
        assert page.locator(".box.group b").all_inner_texts() == ["Then branch", "Else branch"]
        assert page.locator(".when").all_inner_texts() == [f"only if {condition} is {x}" for x in ("true", "false")]
        assert "early" not in page.inner_text("#boxes") and page.locator(".box.gpu", has_text="If").count() == 1
        user.press(page.locator(f".box.{side}"))
    assert page.locator("#trail button").all_inner_texts() == ["Model", "Then branch", "Else branch"]
    assert page.locator(".box.gpu").count() == 6 and "early" in page.inner_text("#boxes")


def test_layers_that_each_hold_an_if_still_fold_and_many_results_do_not(open_page):
    g = Graph()
    x, flag = g.input("x", [4, 4]), g.input("flag", [], "bool")
    for _ in range(4):
        y = g.LogSoftmax(g.Softmax(x))
        x = g.Softmax(g.branch(flag, lambda b, y=y: b.Neg(y), lambda b, y=y: b.Abs(y)))
    many = g.branch(flag, *[lambda b, k=k: [b.Add(x, float(k + n)) for n in range(30)] for k in (1, 99)], outputs=30)
    page = open_page(g.model(*many), "--no-optimize")
    headings = ["4 \N{MULTIPLICATION SIGN} block", "Then branch", "Else branch", "Results of the If"]
    assert page.locator(".box b").all_inner_texts() == headings
    page.locator(".box.repeat").click()
    assert page.locator(".box.group b").all_inner_texts() == headings[1:3]


def test_each_value_in_a_shared_download_shows_its_copy(user):
    g = Graph()
    x = g.input("x", ["n"])
    page = user.open(g.model(g.Compress(x, g.Greater(x, 0.0), name="up"), g.Compress(x, g.Less(x, 0.0), name="down")))
    assert "1 interior copy" in page.inner_text("#legend") and page.locator(".box.copy").count() == 2
    for row, own, other in zip(page.locator("#list .row").all(), ("up", "down"), ("down", "up"), strict=True):
        user.press(row)
        sharer, maker, reader = page.locator("#details button").all_inner_texts()
        assert other in sharer and own in maker and reader == f"Compress {own}"


def test_a_free_size_points_to_dim_and_the_remedy_and_tabs_are_in_sight(user):
    g = Graph()
    x = g.input("x", ["batch", "length", 12])
    model = g.model(g.Softmax(g.Neg(g.Softmax(g.Concat(x, x, axis=1)))))
    page = user.open(model, "--cpu", "Neg")
    user.press(page.locator("#list .row").first)
    assert "1.5 kB with --dim batch=1 --dim length=16" in page.inner_text("#details")
    user.search("softmax")
    tabs = page.locator("#tabs button").all()
    assert len(tabs) == 5 and all(map(is_in_sight, tabs)) and is_in_sight(page.get_by_text("drop --cpu Neg"))
    assert page.evaluate("document.documentElement.scrollWidth") == user.width
    user.open(model, "--cpu", "Neg", "--dim", "batch=1", "--dim", "length=16")
    assert "1.5 kB, float32[1, 32, 12]" in page.inner_text("#list") and "--dim" not in page.inner_text("#list")


def test_search_ranks_an_exact_name_first(user):
    g = Graph()
    x = g.input("x", [4, 4])
    for name in ("norm_10", "a/norm_1", "NORM_1", "norm_1"):
        x = g.Softmax(x, name=name)
    page = user.open(g.model(x))
    assert user.search("norm_1").locator("small").all_inner_texts()[:4] == ["norm_1", "NORM_1", "norm_10", "a/norm_1"]
    page.keyboard.press("Enter")
    assert page.inner_text("#details p") == "norm_1" and is_in_sight(page.locator(".box.selected small"))


def test_search_finds_a_declined_reason(user, capsys):
    page = user.open(encoder(), "--cpu", "Softmax", "--json")
    declined = json.loads(capsys.readouterr().out)["declined"][0]
    rows = user.search(f"{declined['fusion']}: {declined['reason']}")
    user.press(rows.filter(has_text=declined["reason"]).first)
    assert declined["reason"] in page.inner_text("#details")


REMOVALS = """
<ir_version: 10, opset_import: ["" : 18]>
removals (float[n, 4] x) => (float[n, 4] y) {
    [the_constant] two = Constant<value = float {2}>()
    [the_square] four = Mul(two, two)
    [the_identity] a = Identity(x)
    [the_dead_end] unread = Relu(x)
    [the_shape] s = Shape(x)
    [the_same_shape] t = Shape(x)
    [the_softmax] b = Softmax(a)
    [the_twin] c = Softmax(a)
    [the_sum] d = Sum(b, c, four)
    [the_view] e = Reshape(d, s)
    [the_end] y = Expand(e, t)
}
"""


def test_search_says_why_a_node_was_removed(user):
    page = user.open(onnx.parser.parse_model(REMOVALS).SerializeToString())
    reasons = {
        "the_constant": "only holds a constant",
        "the_square": "computed at load",
        "the_identity": "leaves its input as it is",
        "the_dead_end": "nothing reads its result",
        "the_same_shape": "another node computes the same value",
        "the_twin": "another node computes the same value",
    }
    for name, reason in reasons.items():
        assert reason in user.search(name).first.inner_text()
    user.press(page.locator("#list .row").first)
    assert "removed at load" in page.inner_text("#details")
    assert "removed" not in user.search("the_softmax").first.inner_text()


@pytest.mark.parametrize("flags", [[], ["--cpu", "Neg"]])
def test_an_if_that_is_decided_at_load_is_said_to_be_removed(tmp_path, capsys, flags):
    model = onnx.parser.parse_model(
        CONTROL.replace("If(flag)", "If(yes)").replace(") {\n    [conv]", ") <bool yes = {1}> {\n    [conv]")
    )
    model.graph.node[-1].name, model.graph.node[-1].attribute[1].g.node[0].name = "choice", "untaken"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert main(["explain", str(path), "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    causes = {each["node"]: each["cause"] for each in report["removed_nodes"]}
    assert (causes["choice"], causes["untaken"]) == ("inlined", "untaken")
    assert causes.keys().isdisjoint({"conv", "inner", "slow", "taken"})
    assert "Transpose" not in [each["op"] for each in report["removed_nodes"]]  # the model has none


def test_the_list_stays_where_it_is_and_the_panel_starts_at_its_top(user):
    g = Graph()
    x = g.Softmax(g.input("x", [4, 4]), name="hub")
    y = g.LogSoftmax(x, name="hub2")
    page = user.open(g.model(*[g.Add(each, float(n + 1)) for n in range(15) for each in (x, y)]), "--no-optimize")
    first, second = user.search("hub").all()[:2]
    places = [first.bounding_box(), second.bounding_box()]
    user.press(first)
    assert [first.bounding_box(), second.bounding_box()] == places
    assert page.evaluate("details.scrollTop = 999, details.scrollTop") > 0
    user.press(second)
    assert page.inner_text("#details p") == "hub2" and page.evaluate("details.scrollTop") == 0


def test_back_and_forward_move_between_views(user):
    page = user.open(layers(5), "--cpu", "Neg")

    def view():
        return page.inner_text("#trail"), page.inner_text("#details"), page.inner_text("#boxes")

    views = [view()]
    for box in (".box.repeat", ".box.cpu"):
        user.press(page.locator(box))
        views.append(view())
    assert len(set(views)) == 3
    for move, wanted in ((page.go_back, 1), (page.go_back, 0), (page.go_forward, 1), (page.reload, 1)):
        move()
        assert view() == views[wanted]


@pytest.mark.parametrize("width", [1280, 390])
def test_focus_survives_enter_and_shows_on_a_search_hit(open_page, width):
    user = User(open_page, width, "keyboard")
    page = user.open(layers(5), "--cpu", "Neg")
    user.press(page.locator(".box.repeat"))
    assert page.locator("#boxes > :focus").count() == 1
    for staying in (page.locator(".box.cpu"), page.locator("#list .row").first, page.get_by_text("Launches 20")):
        user.press(staying)
        assert has_focus(staying)
    user.press(page.locator("#details button").first)
    assert has_focus(page.locator("#details"))
    user.press(page.locator("#trail button").first)
    assert has_focus(page.locator(".box.repeat"))

    user.search("Neg")
    hit = page.locator(".box.found")
    outline = "x => getComputedStyle(x).outlineStyle"
    assert hit.evaluate(outline) == "none" and hit.evaluate("x => getComputedStyle(x).boxShadow").count("242, 194, 48")
    while not has_focus(hit):
        page.keyboard.press("Tab")
    assert hit.evaluate(outline) == "solid"


def test_the_launches_are_on_the_page(user, capsys):
    g = Graph()
    model = g.model(g.Transpose(g.Softmax(g.Softmax(g.input("x", ["n", 8, 16])), name="second"), perm=[0, 2, 1]))
    page = user.open(model, "--json")
    assert json.loads(capsys.readouterr().out)["launches"]["total"]["launches"] == 3
    user.press(page.get_by_role("button", name="Launches 3"))
    headings = ["Computing: 2 launches, 2 kB", "Pure copies on the GPU: 1 launch, 1 kB"]
    assert page.locator("#list h3").all_inner_texts() == headings and "--dim n=1" in page.inner_text("#list")
    user.press(page.locator("summary", has_text="Softmax"))
    user.press(page.locator("#list .row", has_text="second"))
    assert "Computing: 1 launch, 1 kB" in page.inner_text("#details")


def test_dragging_the_graph_opens_nothing(open_page):
    page = open_page(layers(5))
    page.locator(".box.repeat").hover()
    page.mouse.down()
    page.locator(".box.repeat").hover(position={"x": 20, "y": 20})
    page.mouse.up()
    assert page.inner_text("#trail") == "Model"


def test_a_model_with_no_nodes(open_page):
    g = Graph()
    assert "0 interior copies" in open_page(g.model(g.constant([1.0]))).inner_text("#legend")


def test_fixed_inputs_give_copies_the_sizes_that_a_run_moves(tmp_path, capsys):
    g, model = Graph(), tmp_path / "model.onnx"
    x = g.input("x", ["n", 6])
    wide = g.Expand(g.Reshape(g.Relu(x), [-1, 1]), g.Mul(g.Shape(x), [6, 2]))
    model.write_bytes(g.model(g.Softmax(g.ReduceMax(g.Relu(g.Neg(wide)), [0]))))
    flags = [str(model), "--cpu", "Neg", "--cpu", "ReduceMax", "--json"]
    sizes = []
    for dims in ([], ["--dim", "n=5"]):
        assert main(["explain", *flags, *dims]) == 0
        sizes.append([copy["bytes"] for copy in json.loads(capsys.readouterr().out)["copies"]])
    assert sizes == [[None] * 4, [1440, 1440, 1440, 48]]


def test_a_missing_extra_is_named_before_the_model_is_read(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert main(["explain", "absent.onnx", "--html", "page.html"]) == 1
    assert "its extra `html`" in capsys.readouterr().err


def test_the_page_is_written_even_when_there_are_too_many_copies(tmp_path, capsys):
    pytest.importorskip("pygraphviz")
    model, html = tmp_path / "model.onnx", tmp_path / "page.html"
    model.write_bytes(layers(5))
    assert main(["explain", str(model), "--cpu", "Neg", "--max-copies", "9", "--html", str(html)]) == 1
    assert html.exists() and "' to the GPU and 2 more" in capsys.readouterr().err
    for wrong in (model, tmp_path / "absent/page.html"):
        assert main(["explain", str(model), "--html", str(wrong)]) == 1
    assert onnx.load(model).graph.node


@pytest.mark.parametrize(
    ("text", "repeats"),
    [("xabcabcabcy", [(1, 10, 3)]), ("ababab", []), ("a" * 13 + "bcdebcde", [(0, 13, 1), (13, 21, 4)]), ("", [])],
)
def test_finding_repeats(text, repeats):
    assert find_repeats(np.array(list(map(ord, text)))) == repeats


@pytest.mark.parametrize("kinds", [["gpu"], ["gpu", "cpu", "copy", "shape"], ["shape"] * 200 + ["gpu"]])
def test_an_outline_holds_each_vertex_once_in_order_and_in_a_small_view(kinds):
    random = np.random.default_rng(1)
    graph = [
        Vertex(random.choice(kinds), random.choice([*"abc"]), "", "", random.integers(0, at, 2).tolist() if at else [])
        for at in range(1500)
    ]
    groups = [root := outline(graph)]
    places = {vertex: place for place, vertex in enumerate(root.vertices())}
    assert sorted(root.vertices()) == list(range(len(graph)))
    assert all(places[source] < places[at] for at, vertex in enumerate(graph) for source in vertex.inputs)
    for group in groups:
        groups += [child for child in group.children if isinstance(child, Group)]
        assert group.kind == "repeat" or len(group.children) <= MOST_IN_VIEW
