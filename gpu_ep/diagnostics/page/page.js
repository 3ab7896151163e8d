// Draws one group at a time. Text from the model only ever becomes text nodes and tooltips.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { title, vertices, groups, layouts, declined, rewritten, removed, removedNodes, launches } = data;
const KINDS = { gpu: "on the GPU", cpu: "on the CPU", shape: "for shapes, on the CPU" };
const BRANCHES = { then: ["Then branch", "true"], else: ["Else branch", "false"] };
const PAGE_ROWS = 100;
const viewport = byId("viewport");
const state = { group: null, selected: null, found: new Set(), words: [], nextHit: 0, zoom: 1 };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean).flatMap((child) => (child.nodeType ? child : withWholeFlags(child))));
  return made;
}
// A browser would break a line between the dashes of "--dim".
const withWholeFlags = (text) =>
  text
    .split(/(--[a-z]+)/)
    .map((part, at) => (at % 2 ? Object.assign(element("span", "flag"), { textContent: part }) : part));
const button = (className, onclick, ...children) =>
  Object.assign(element("button", className, ...children), { onclick });
const digits = new Intl.NumberFormat("en").format;
const counted = (n, one, many = one + "s") => `${digits(n)} ${n === 1 ? one : many}`;
const ofKind = (list, kind) => list.filter((vertex) => vertex.kind === kind);
const transfers = (list) => new Set(ofKind(list, "copy").map((copy) => copy.transfer)).size;
const lastPart = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);

function inBytes(count) {
  const power = [3, 2, 1].find((each) => count >= 1000 ** each) ?? 0;
  return `${+(count / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB"][power]}`;
}

function groupBy(list, key) {
  const lists = new Map();
  for (const each of list) (lists.get(key(each)) ?? lists.set(key(each), []).get(key(each))).push(each);
  return [...lists.values()].sort((a, b) => b.length - a.length);
}

// The three parts of a count of launches, each as a number and its bytes.
const PARTS = [
  { heading: "Computing", kind: "gpu", of: (x) => [x.launches - x.copies, x.bytes - x.copy_bytes] },
  { heading: "Pure copies on the GPU", kind: "copy", of: (x) => [x.copies, x.copy_bytes] },
  { heading: "Skipped on a repeat", kind: "shape", of: (x) => [x.skipped, x.skipped_bytes] },
];
const work = ([count, bytes]) => `${counted(count, "launch", "launches")}, ${inBytes(bytes)}`;

// Numbers become references. An entry is a vertex, or a note on a node of the model that is not in the graph.
const entries = [...vertices];
const named = new Map();
function addNote(name, op, reason) {
  const note = { kind: "note", name, op, reason, inputs: [], types: [], sources: [], values: [], scopes: [] };
  entries.push(Object.assign(note, { readers: [], declined: [], rewritten: [] }));
  named.set(name, note);
  return note;
}
const entryOf = (name) => named.get(name) ?? addNote(name, "Node", "other nodes do its work");

for (const vertex of vertices) Object.assign(vertex, { readers: [], declined: [], rewritten: [], members: [vertex] });
for (const vertex of vertices) {
  vertex.inputs = vertex.inputs.map((index) => vertices[index]);
  for (const input of vertex.inputs) input.readers.push(vertex);
  if (vertex.kind in KINDS) for (const name of vertex.sources) named.set(name, vertex);
}
for (const vertex of vertices) if (vertex.kind in KINDS) named.set(vertex.name, vertex);
for (const { node, op, reason } of removedNodes) addNote(node, op, `removed at load: ${reason}`);
for (const each of declined) entryOf(each.node).declined.push(`${each.fusion}: ${each.reason}`);
for (const each of rewritten) entryOf(each.node).rewritten.push(`${each.rewrite}: ${each.effect}`);
for (const { nodes, reason } of launches.leftOut) for (const name of nodes) entryOf(name).leftOut = reason;
for (const shared of groupBy(ofKind(vertices, "copy"), (copy) => copy.transfer))
  for (const copy of shared) copy.sharers = shared.filter((other) => other !== copy);
for (const each of entries) {
  each.names = [each.name, ...each.sources, ...each.values].map((name) => name.toLowerCase());
  each.remarks = [each.reason, ...each.declined.map((line) => `declined ${line}`), ...each.rewritten];
  each.text = [...each.names, each.op, ...each.remarks].join("\n").toLowerCase();
}
for (const group of [...groups].reverse()) {
  group.children = group.children.map((child) => (child < 0 ? groups[~child] : vertices[child]));
  group.members = group.children.flatMap((child) => child.members);
  group.ports = (group.ports ?? []).map((port) => port.map((index) => vertices[index]));
  for (const child of group.children) child.parent = group;
}

// The graph

// What the names of a group's nodes share, such as "encoder/layer.3", less any outer folders.
function sharedName(group) {
  const working = group.members.filter((vertex) => vertex.kind === "gpu" || vertex.kind === "cpu");
  const [first, ...others] = (working.length ? working : group.members).map((each) => each.name.split(/(?=[/.])/));
  const differs = first.findIndex((part, at) => others.some((parts) => parts[at] !== part));
  return first
    .slice(0, differs < 0 ? undefined : differs)
    .join("")
    .split("/")
    .filter(Boolean)
    .slice(-2)
    .join("/");
}

function heading(group) {
  const fixed = { model: "Model", shapes: "Shape arithmetic", body: "Loop body", results: "Results of the If" };
  if (group.kind in fixed) return fixed[group.kind];
  if (group.kind in BRANCHES) return BRANCHES[group.kind][0];
  const name = sharedName(group);
  if (group.kind === "repeat") return `${group.children.length} × ${name || "block"}`;
  return `Part ${ofKind(group.parent.children, "section").indexOf(group) + 1}${name && `: ${name}`}`;
}

const onlyIf = (kind, condition) => `only if ${condition} is ${BRANCHES[kind][1]}`;

function groupBox(group) {
  const { members } = group,
    copies = transfers(members),
    nodes = members.filter((vertex) => vertex.kind in KINDS);
  const working = nodes.filter((vertex) => vertex.kind !== "shape");
  const operators = groupBy(working.length ? working : nodes, (vertex) => vertex.op)
    .slice(0, 4)
    .map(([vertex]) => vertex.op);
  const bar = Object.keys(KINDS).map((kind) => {
    const count = ofKind(members, kind).length;
    return count && Object.assign(element("span", kind), { style: `flex: ${count}` });
  });
  const isBranch = group.kind in BRANCHES;
  const box = button(
    `box group ${group.kind}`,
    () => go(group, state.selected),
    element("b", "", copies && element("i", "", counted(copies, "copy", "copies")), heading(group)),
    isBranch && element("small", "when", onlyIf(group.kind, lastPart(group.owner, 22))),
    element("small", "", `${counted(nodes.length, "node")}: ${operators.join(", ")}`),
    element("span", "bar", ...bar),
  );
  return Object.assign(box, {
    title: `Open ${heading(group)}${isBranch ? `, ${onlyIf(group.kind, group.owner)}` : ""}`,
  });
}

function vertexBox(vertex) {
  const fused = vertex.sources.length > 1 && `${vertex.sources.length} fused`;
  const mark = vertex.kind !== "copy" && (fused || (vertex.kind === "gpu" ? "GPU" : "CPU"));
  const text = vertex.kind === "copy" ? vertex.types[0] : lastPart(vertex.name, 25);
  const box = button(
    `box ${vertex.kind}`,
    () => select(vertex),
    element("b", "", vertex.sharers?.length ? `${vertex.op}, shared` : vertex.op),
    element("small", "", mark && element("i", "", mark), text),
  );
  return Object.assign(box, { title: `${vertex.name}\n${vertex.reason}` });
}

function portBox(port) {
  const [first] = port,
    inside = first.kind !== "input" && first.kind !== "output";
  const name = inside ? first.op : first.name;
  const text = port.length > 1 ? `${lastPart(name, 14)} and ${port.length - 1} more` : name;
  const box = button(`port ${inside ? "" : first.kind}`, () => select(first), text);
  return Object.assign(box, {
    title: port
      .slice(0, 20)
      .map((vertex) => vertex.name)
      .join("\n"),
  });
}

function drawGraph() {
  const { group } = state,
    layout = layouts[group.layout];
  const boxes = [
    ...group.children.map((child) =>
      Object.assign((child.children ? groupBox : vertexBox)(child), { contents: child.members, child }),
    ),
    ...group.ports.map((port) => Object.assign(portBox(port), { contents: port })),
  ];
  boxes.forEach((box, at) => {
    const [x, y, width, height] = layout.boxes[at];
    box.style = `left: ${x - width / 2}px; top: ${y - height / 2}px; width: ${width}px; height: ${height}px`;
  });
  const edges = layout.edges.map(([from, to, x, y, ...curve]) => {
    const path = document.createElementNS(byId("wires").namespaceURI, "path");
    const ends = [boxes[from], boxes[to]];
    const either = (test) => ends.some(test);
    path.setAttribute("d", `M${x} ${y}C${curve.join(" ")}`);
    path.classList.toggle(
      "copy",
      either((box) => box.child?.kind === "copy"),
    );
    path.classList.toggle(
      "branch",
      either((box) => box.child?.kind in BRANCHES),
    );
    path.classList.toggle(
      "shape",
      either((box) => box.contents.every((vertex) => vertex.kind === "shape")),
    );
    return Object.assign(path, { ends });
  });
  byId("boxes").replaceChildren(...boxes);
  byId("edges").replaceChildren(...edges);
}

// It keeps the elements, and so the focus.
function drawMarks() {
  const { selected, found } = state;
  for (const box of byId("boxes").children) {
    box.classList.toggle("selected", box.contents.includes(selected));
    box.classList.toggle(
      "found",
      box.contents.some((vertex) => found.has(vertex)),
    );
  }
  for (const path of byId("edges").children) {
    const isSelected = path.ends.some((box) => box.classList.contains("selected"));
    path.classList.toggle("selected", isSelected && !path.classList.contains("copy"));
  }
  for (const each of byId("list").querySelectorAll(".row")) each.classList.toggle("current", each.entry === selected);
}

function zoom(factor) {
  const [width, height] = layouts[state.group.layout].size;
  state.zoom = Math.min(Math.max(factor, 0.1), 2);
  byId("canvas").style = `width: ${width}px; height: ${height}px; zoom: ${state.zoom}`;
}

// To scroll down is easier than to scroll sideways, so the width may shrink a view further than the height.
function fit(leastByWidth, leastByHeight) {
  const [width, height] = layouts[state.group.layout].size;
  const byWidth = Math.max(leastByWidth, (viewport.clientWidth - 50) / width);
  zoom(Math.min(1, byWidth, Math.max(leastByHeight, (viewport.clientHeight - 44) / height)));
}

// Unlike scrollIntoView, it moves nothing but the graph.
function reveal(box) {
  const [inner, outer] = [box, viewport].map((each) => each.getBoundingClientRect());
  const offset = (start, end) =>
    inner[start] < outer[start] || inner[end] > outer[end]
      ? (inner[start] + inner[end] - outer[start] - outer[end]) / 2
      : 0;
  viewport.scrollBy(offset("left", "right"), offset("top", "bottom"));
}

function blockChooser(group, blocks) {
  const number = Object.assign(element("input", ""), {
    type: "number",
    min: 1,
    max: blocks.length,
    ariaLabel: "Block",
  });
  number.value = blocks.indexOf(group) + 1;
  number.onchange = () => {
    go(blocks[number.value - 1] ?? group, state.selected);
    [...byId("trail").querySelectorAll("input")].at(-1).focus();
  };
  return number;
}

function drawTrail() {
  const parts = [];
  for (let group = state.group; group; group = group.parent) {
    const blocks = group.parent?.kind === "repeat" && group.parent.children;
    if (group.kind === "repeat") continue;
    const crumb = [button("", () => go(group, state.selected), blocks ? sharedName(group) || "Block" : heading(group))];
    if (blocks) crumb.push(blockChooser(group, blocks), `of ${blocks.length}`);
    if (group.kind in BRANCHES) crumb.push(onlyIf(group.kind, lastPart(group.owner, 22)));
    parts.unshift(...(group.parent ? ["›"] : []), ...crumb);
  }
  byId("trail").replaceChildren(...parts.map((part) => (part.nodeType ? part : element("span", "", part))));
  byId("trail").scrollLeft = byId("trail").scrollWidth;
}

// Views, which the browser's history holds

function show(group, selected) {
  const [earlier, focused] = [state.group, document.activeElement];
  const wasInDetails = byId("details").contains(focused);
  const isNew = { group: group !== earlier, selection: selected !== state.selected || !earlier };
  Object.assign(state, { group, selected });
  if (isNew.group) {
    drawTrail();
    drawGraph();
    fit(0.65, viewport.clientHeight < 400 ? 0.65 : 0.8);
    viewport.scrollTo((viewport.scrollWidth - viewport.clientWidth) / 2, 0);
  }
  if (isNew.selection) drawDetails();
  drawMarks();

  const boxes = [...byId("boxes").children];
  const left = isNew.group && boxes.find((box) => earlier && [earlier, earlier.parent].includes(box.child));
  const chosen = boxes.find((box) => box.classList.contains("selected") && (box.child || !selected.parent));
  const target = (isNew.selection ? chosen || left : left || chosen) || (isNew.group && boxes[0]);
  if (target) reveal(target);
  if (!focused.isConnected) (wasInDetails ? byId("details") : target || viewport).focus({ preventScroll: true });
}

const currentView = () => ({
  group: groups.indexOf(state.group),
  selected: entries.indexOf(state.selected),
  place: [state.zoom, viewport.scrollLeft, viewport.scrollTop],
});

function go(wanted, selected) {
  const group = wanted.kind === "repeat" ? wanted.children[0] : wanted;
  if (group === state.group && selected === state.selected) return show(group, selected);
  history.replaceState(currentView(), "");
  show(group, selected);
  history.pushState(currentView(), "");
}

function restore(view) {
  const group = groups[view?.group];
  if (!(group?.layout >= 0)) return show(groups[0], null); // a first visit, or the file has been written again
  show(group, entries[view.selected] ?? null);
  const [factor, left, top] = view.place;
  zoom(factor);
  viewport.scrollTo(left, top);
}

const select = (entry) => go(entry.kind === "note" ? state.group : (entry.parent ?? groups[0]), entry);

// The panel

function launchLines({ kind, counts, leftOut, op, scopes }) {
  if (leftOut) return [`not counted: ${leftOut}`];
  if (kind !== "gpu" || op === "Loop" || !launches.total) return [];
  if (!counts) return [scopes.length ? "none of its own in the run that is counted" : "none of its own"];
  return PARTS.filter((part) => part.of(counts)[0]).map((part) => `${part.heading}: ${work(part.of(counts))}`);
}

function facts(entry) {
  const links = (list, label = (each) => `${each.op} ${each.name}`) =>
    list.slice(0, PAGE_ROWS).map((each) => button("", () => select(each), label(each)));
  const isCopy = entry.kind === "copy";
  const rows = Object.entries({
    Remedy: isCopy ? [entry.remedy] : [],
    [isCopy ? "Size" : "Result"]: entry.types,
    Runs: entry.kind in KINDS ? [entry.kind === "gpu" ? KINDS.gpu : KINDS.cpu] : [],
    [isCopy ? "Cause" : "Reason"]: [entry.reason],
    "Same download": links(entry.sharers ?? [], (each) => each.name),
    Declined: entry.declined,
    Rewritten: entry.rewritten,
    Launches: launchLines(entry),
    Reads: links(entry.inputs),
    "Read by": links(entry.readers),
    Replaces: entry.sources.length > 1 ? entry.sources : [],
  })
    .filter(([, lines]) => lines.length)
    .flatMap(([term, lines]) => [
      element("dt", "", term),
      element("dd", "", ...lines.map((line) => (line.nodeType ? line : element("span", "", line)))),
    ]);
  return [element("h2", entry.kind, entry.op), element("p", "", entry.name), element("dl", "", ...rows)];
}

function overview() {
  const causes = Object.entries(removed).map(([cause, count]) => `${digits(count)} ${cause}`);
  const lines = [
    "Click a node to see why it runs where it does, or a card to open it. Esc closes a card, and Back returns to the earlier view.",
    `${launches.summary}.`,
    causes.length && `Nodes removed at load: ${causes.join(", ")}. The search finds each by its name.`,
  ];
  return lines.filter(Boolean).map((line) => element("p", "", line));
}

function drawDetails() {
  byId("details").replaceChildren(...(state.selected ? facts(state.selected) : overview()));
  byId("details").scrollTop = 0;
}

function row(entry, ...lines) {
  const texts = lines.filter(Boolean).map((line) => element("small", "", line));
  const className = `row ${entry.kind} ${entry === state.selected ? "current" : ""}`;
  return Object.assign(
    button(className, () => select(entry), element("b", "", entry.op), ...texts),
    { entry },
  );
}

// Long lists are built a page at a time.
function appendRows(parent, list, make) {
  parent.append(...list.slice(0, PAGE_ROWS).map(make));
  if (list.length <= PAGE_ROWS) return;
  const showMore = () => {
    appendRows(parent, list.slice(PAGE_ROWS), make);
    const next = more.nextElementSibling;
    (next.querySelector("summary") ?? next).focus({ preventScroll: true });
    more.remove();
  };
  const more = button("row", showMore, `${digits(list.length - PAGE_ROWS)} more…`);
  parent.append(more);
}

function folder(summary, list, make) {
  const made = element("details", "", summary);
  made.addEventListener("toggle", () => appendRows(made, list, make), { once: true });
  return made;
}
const countedFolder = (name, note, list, make) =>
  folder(element("summary", "", element("b", "", `${list.length} × ${name}`), element("small", "", note)), list, make);

const namedRow = (entry) => row(entry, entry.name);

function copyRow(copy) {
  const others = copy.sharers.length;
  const shared = others && `shares copy ${copy.transfer + 1} with ${counted(others, "other value")}`;
  return row(copy, `${copy.name}: ${copy.types[0]}`, copy.types[1], shared, copy.reason);
}

function foundRow(entry) {
  const matches = (text) => state.words.some((word) => text.toLowerCase().includes(word));
  const source = !matches(entry.name) && entry.sources.find(matches);
  const remarks = entry.remarks.filter((text, at) => matches(text) || (entry.kind === "note" && !at));
  return row(entry, entry.name, source && `replaces ${source}`, ...remarks);
}

function launchFolders(part) {
  const byWork = (a, b) => b[0] - a[0] || b[1] - a[1];
  const operators = launches.operators.map(([op, counts]) => [...part.of(counts), op]).filter(([count]) => count);
  const folders = operators.sort(byWork).map(([count, bytes, op]) => {
    const summary = element(
      "summary",
      `share ${part.kind}`,
      element("b", "", op),
      element("small", "", work([count, bytes])),
    );
    summary.style.setProperty(
      "--share",
      `${(100 * count) / Math.max(launches.total.launches, launches.total.skipped)}%`,
    );
    const nodes = vertices.filter((vertex) => vertex.op === op && vertex.counts && part.of(vertex.counts)[0]);
    nodes.sort((a, b) => byWork(part.of(a.counts), part.of(b.counts)));
    const made = folder(summary, nodes, (vertex) => row(vertex, vertex.name, work(part.of(vertex.counts))));
    if (!nodes.length) made.append(element("p", "row", OWNERLESS[op]));
    return made;
  });
  return folders.length ? [element("h3", "", `${part.heading}: ${work(part.of(launches.total))}`), ...folders] : [];
}
const OWNERLESS = {
  "(results)": "They put the results of a stretch of GPU work where the host or a later stretch reads them.",
  "(arguments)": "They write small host values to the GPU.",
};

function drawLaunches(list) {
  const paragraphs = [...(launches.total?.launches ? [] : [launches.summary]), ...launches.notes];
  list.append(...paragraphs.map((line) => element("p", "", `${line}.`)), ...PARTS.flatMap(launchFolders));
}

// Gives a tab's `draw`, for rows or for folders of them.
const listing = (all, make, none) => (list) =>
  all().length ? appendRows(list, all(), make) : list.append(element("p", "", none));

const copies = ofKind(vertices, "copy").sort((a, b) => a.transfer - b.transfer);
const fused = vertices.filter((vertex) => vertex.sources.length > 1);
const TABS = {
  Copies: {
    count: () => transfers(copies),
    draw: listing(() => copies, copyRow, "There is no copy inside the model: only feeds and fetches cross."),
  },
  Launches: { count: () => launches.total?.launches ?? "?", draw: drawLaunches },
  Fused: {
    count: () => fused.length,
    draw: listing(
      () => groupBy(fused, (vertex) => `${vertex.op} ${vertex.reason}`),
      (list) => countedFolder(list[0].op, list[0].reason, list, namedRow),
      "Nothing was fused.",
    ),
  },
  Declined: {
    count: () => declined.length,
    draw: listing(
      () => groupBy(declined, (each) => `${each.fusion} ${each.reason}`),
      (list) => countedFolder(list[0].fusion, list[0].reason, list, ({ node }) => row(entryOf(node), node)),
      "No fusion was declined.",
    ),
  },
  Found: {
    count: () => state.found.size,
    draw: listing(() => [...state.found], foundRow, "Nothing matches the search."),
  },
};
const firstTab = copies.length ? "Copies" : "Launches";
for (const [name, tab] of Object.entries(TABS)) byId("tabs").append((tab.button = button("", () => drawList(name))));

function drawList(current) {
  for (const [name, tab] of Object.entries(TABS)) {
    tab.button.textContent = `${name} ${tab.count()}`;
    tab.button.className = name === current ? "current" : "";
    tab.button.ariaPressed = name === current;
  }
  TABS.Found.button.hidden = !state.words.length;
  byId("list").replaceChildren();
  TABS[current].draw(byId("list"));
  byId("list").scrollTop = 0;
}

// The search

function rank(entry, query) {
  const lower = query.toLowerCase();
  return [
    entry.name === query && entry.kind !== "copy",
    entry.name === query || entry.sources.includes(query),
    entry.names.includes(lower),
    entry.kind !== "note" && entry.op.toLowerCase() === lower,
    entry.kind !== "note" && entry.names.some((name) => name.includes(lower)),
    entry.kind !== "note",
    true,
  ].indexOf(true);
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const hits = words.length ? entries.filter((entry) => words.every((word) => entry.text.includes(word))) : [];
  const ranked = hits.map((entry) => [rank(entry, query), entry]).sort(([a], [b]) => a - b);
  Object.assign(state, { words, found: new Set(ranked.map(([, entry]) => entry)), nextHit: 0 });
  drawList(words.length ? "Found" : firstTab);
  drawMarks();
}

byId("search").oninput = ({ target }) => search(target.value.trim());
byId("search").onkeydown = (event) => {
  const found = [...state.found];
  if (event.key === "Enter" && found.length) select(found[state.nextHit++ % found.length]);
  if (event.key === "ArrowDown") (event.preventDefault(), byId("list").querySelector("button, summary")?.focus());
};
document.onkeydown = (event) => {
  if (event.target === byId("search")) return;
  const { parent } = state.group;
  if (event.key === "Escape" && parent) go(parent.kind === "repeat" ? parent.parent : parent, state.selected);
  if (event.key === "/") (event.preventDefault(), byId("search").focus());
};
window.onpopstate = (event) => restore(event.state);
byId("skip").onclick = () => byId("details").focus();
byId("zoom-in").onclick = () => zoom(state.zoom * 1.25);
byId("zoom-out").onclick = () => zoom(state.zoom / 1.25);
byId("zoom-fit").onclick = () => fit(0, 0);

let dragged = 0; // pixels. A box follows the pointer, so the end of a drag would be a click on it.
viewport.onmousedown = () => (dragged = 0);
viewport.onmousemove = ({ buttons, target, movementX, movementY }) => {
  if (buttons !== 1 || !target.closest("#canvas")) return;
  dragged += Math.hypot(movementX, movementY);
  viewport.scrollBy(-movementX, -movementY);
};
viewport.addEventListener("click", (event) => event.detail && dragged > 6 && event.stopPropagation(), true);

document.title = `${title} – gpu-ep explain`;
byId("title").append(title);
byId("title").title = title;
byId("legend").append(
  ...Object.entries(KINDS).map(([kind, text]) =>
    element("span", kind, `${digits(ofKind(vertices, kind).length)} ${text}`),
  ),
  element("span", "copy", counted(transfers(copies), "interior copy", "interior copies")),
);
drawList(firstTab);
restore(history.state);
