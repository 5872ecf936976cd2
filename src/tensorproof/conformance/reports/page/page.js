"use strict";
// A report's text reaches the page only as text nodes and attribute values, never as markup.
const report = JSON.parse(document.getElementById("report").textContent);
const form = document.getElementById("filters");
const dialog = document.querySelector("dialog");
const STATUSES = Object.keys(report.marks); // the gravest first
const DTYPES = Object.keys(report.dtypes);
const PAIRS = { index_dtype: "index", with_dtype: "second operand", to_dtype: "target" };
const LISTED_AT_FIRST = 12;
const LISTED_NEXT = 100;
const ROWS_UNDER_A_HEAD = 25;

const findingsOf = new Map(report.cells.map((cell) => [cell.id, []]));
for (const finding of report.findings) {
  for (const id of finding.cells) findingsOf.get(id)?.push(finding);
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function groupBy(cells, key) {
  const groups = new Map();
  for (const cell of cells) {
    if (!groups.has(cell[key])) groups.set(cell[key], []);
    groups.get(cell[key]).push(cell);
  }
  return groups;
}

const number = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const note = (text) => make("p", { className: "note" }, text);
const mark = (status) => make("span", { className: `mark ${status}` }, report.marks[status]);
const worstRatio = (cells) => cells.reduce((most, c) => Math.max(most, c.error_ratio ?? 0), 0);
const ratioText = (ratio) => (ratio < 100 ? ratio.toFixed(2) : ratio.toExponential(0));
const byGravity = (cells) =>
  [...cells].sort((a, b) => STATUSES.indexOf(a.status) - STATUSES.indexOf(b.status));

function facts(pairs) {
  const rows = pairs.filter(([, value]) => value !== undefined && value !== null);
  return make("dl", {}, rows.flatMap(([k, v]) => [make("dt", {}, k), make("dd", {}, String(v))]));
}

// The body is built on the first opening, since an audit has thousands of these.
function item(heading, body, open = false) {
  const details = make("details", { className: "item", open }, make("summary", {}, heading));
  const fill = () => details.children.length === 1 && details.append(...body().filter(Boolean));
  if (open) fill();
  details.addEventListener("click", fill);
  return details;
}

function list(things, draw) {
  const box = make("div", {});
  let shown = 0;
  const more = make("button", { className: "more", type: "button", onclick: extend });
  function extend() {
    const next = things.slice(shown, shown + (shown ? LISTED_NEXT : LISTED_AT_FIRST));
    shown += next.length;
    more.before(...next.map(draw));
    more.textContent = `Show more (${number(things.length - shown)} left)`;
    more.hidden = shown >= things.length;
  }
  box.append(more);
  extend();
  return box;
}

function cellItem(cell, open = false) {
  const ratio = cell.error_ratio ? `, error ${ratioText(cell.error_ratio)} of the bound` : "";
  const failed = cell.failed_cases ? ` in ${number(cell.failed_cases)} of ` : ", ";
  const heading = [
    mark(cell.status),
    make("span", { className: "id" }, cell.id),
    make("small", {}, `${cell.status}${failed}${counted(cell.cases, "case")}${ratio}`),
  ];
  const failure = (one) => [
    make("h3", { className: "id" }, one.case),
    make("p", { className: "reason" }, one.reason),
    facts([["cause", one.cause], ...one.facts]),
  ];
  const unfailed = () => [
    facts([
      ["kernel", cell.kernel],
      ["worst case", cell.worst_case],
      ["error over bound", cell.error_ratio],
      ["unavailable", report.environment.unavailable],
    ]),
  ];
  const body = () => (cell.failures.length ? cell.failures.flatMap(failure) : unfailed());
  return item(heading, body, open);
}

function findingItem(finding, cells) {
  const heading = [
    mark(finding.status),
    finding.cause,
    make("small", {}, counted(cells.length, "cell")),
  ];
  const show = () => showDetails(finding.cause, cells);
  return item(heading, () => [
    make("p", { className: "reason" }, finding.reason),
    facts(finding.example),
    finding.script && make("pre", { className: "script" }, finding.script),
    !dialog.open && make("button", { type: "button", onclick: show }, "Show the cells"),
  ]);
}

function findingItems(cells) {
  const groups = new Map(report.findings.map((finding) => [finding, []]));
  for (const cell of cells) {
    for (const finding of findingsOf.get(cell.id)) groups.get(finding).push(cell);
  }
  return [...groups].filter(([, own]) => own.length).map((group) => findingItem(...group));
}

function showDetails(title, cells) {
  const findings = findingItems(cells);
  const draw = (cell) => cellItem(cell, cell.status !== "pass");
  document.getElementById("details-title").textContent = title;
  document.getElementById("details").replaceChildren(...findings, list(byGravity(cells), draw));
  dialog.showModal();
  dialog.scrollTop = 0;
}

function entry(title, cells) {
  if (!cells) return make("td", { title: "no such cell" }, "·");
  const status = byGravity(cells)[0].status;
  const ratio = worstRatio(cells);
  let text = report.marks[status];
  if (form.elements.ratios.checked && ratio) {
    text = status === "pass" ? ratioText(ratio) : `${text} ${ratioText(ratio)}`;
  }
  const share = cells.filter((cell) => cell.status === status).length;
  const label = `${title}: ${status} in ${number(share)} of ${counted(cells.length, "cell")}`;
  const properties = { className: `mark ${status}`, type: "button", title: label };
  const button = make("button", { ...properties, onclick: () => showDetails(title, cells) }, text);
  button.setAttribute("aria-label", label);
  return make("td", {}, button);
}

function errorBar(cells) {
  const ratio = worstRatio(cells);
  const fill = make("span", {});
  fill.style.width = `${100 * Math.min(ratio, 1)}%`;
  const bar = make("span", { className: ratio > 1 ? "bar over" : "bar" }, fill);
  return make("td", { className: "error" }, ratio ? [bar, ratioText(ratio)] : []);
}

function grid(cells, rowKey, columnKey, titleOf, withErrors = false) {
  const columns = DTYPES.filter((dtype) => cells.some((cell) => cell[columnKey] === dtype));
  const head = (text) => make("th", { scope: "col" }, text);
  const heads = [rowKey, ...columns.map((dtype) => report.dtypes[dtype])];
  const rows = [...groupBy(cells, rowKey)].map(([name, row]) => {
    const entries = groupBy(row, columnKey);
    return make(
      "tr",
      {},
      make("th", { scope: "row" }, rowKey === "op" ? name : report.dtypes[name]),
      columns.map((dtype) => entry(titleOf(name, dtype), entries.get(dtype))),
      withErrors && errorBar(row),
    );
  });
  const table = make("table", {});
  while (rows.length) {
    const top = make("tr", {}, heads.map(head), withErrors && head("error / bound"));
    table.append(make("tbody", {}, top, rows.splice(0, ROWS_UNDER_A_HEAD)));
  }
  return make("div", { className: "grid" }, table);
}

function pairGrids(cells) {
  return Object.entries(PAIRS).flatMap(([key, role]) =>
    [...groupBy(cells.filter((cell) => cell[key]), "op")].map(([op, own]) => {
      const titleOf = (dtype, other) => `${op}, ${dtype}, ${role} ${other}`;
      const heading = make("h3", {}, `${op}: dtype by ${role}`);
      return make("div", {}, heading, grid(own, "dtype", key, titleOf));
    }),
  );
}

function section(id, title, ...parts) {
  return make("section", { id }, make("h2", {}, title), ...parts);
}

function filteredCells() {
  const chosen = new FormData(form);
  const statuses = chosen.getAll("status");
  const words = chosen.get("op").toLowerCase().split(/[\s,]+/).filter(Boolean);
  return report.cells.filter(
    (cell) =>
      statuses.includes(cell.status) &&
      (!words.length || words.some((word) => cell.op.includes(word))) &&
      ["dtype", "check"].every((key) => !chosen.get(key) || cell[key] === chosen.get(key)),
  );
}

function draw() {
  const cells = filteredCells();
  const total = counted(report.cells.length, "cell");
  document.getElementById("shown").value = `${number(cells.length)} of ${total} shown`;
  const main = document.querySelector("main");
  if (!cells.length) return main.replaceChildren(note("No cell matches these filters."));
  const ops = section(
    "ops",
    "Ops by dtypes",
    note(
      "An entry shows the gravest of its cells: choose it for details. Error over bound must " +
        "not pass 1. A correctly rounded result can come close, as rounding is most of the bound.",
    ),
    grid(cells, "op", "dtype", (op, dtype) => `${op}, ${dtype}`, true),
  );
  const findings = findingItems(cells);
  const failed = byGravity(cells.filter((cell) => cell.status !== "pass"));
  const pairs = pairGrids(cells);
  const lacks = report.lacks.map(([dtypes, names]) =>
    make("p", {}, names, make("small", {}, ` in ${dtypes}`)),
  );
  const side = make(
    "div",
    { id: "side" },
    lacks.length && section("lacks", "Kernels that it still lacks", lacks),
    findings.length
      ? section("findings", "Findings", list(findings, (finding) => finding))
      : failed.length && section("failures", "Failed cells", list(failed, (c) => cellItem(c))),
    pairs.length && section("second", "Pairs of dtypes", make("div", { id: "pairs" }, pairs)),
  );
  main.replaceChildren(ops, side);
}

function start() {
  const { cases, seconds } = report.summary;
  const effort = ` (${counted(cases, "case")}, ${seconds.toFixed(1)} s)`;
  document.getElementById("summary").append(effort);
  document.getElementById("environment").append(facts(Object.entries(report.environment)));
  for (const status of STATUSES.filter((s) => report.summary[s]).reverse()) {
    const box = { type: "checkbox", name: "status", value: status, defaultChecked: true };
    const parts = [make("input", box), mark(status), `${status} ${number(report.summary[status])}`];
    document.getElementById("statuses").append(make("label", {}, parts));
  }
  const present = groupBy(report.cells, "dtype");
  form.elements.dtype.append(...DTYPES.filter((d) => present.has(d)).map((d) => new Option(d)));
  for (const [check] of groupBy(report.cells, "check")) form.elements.check.add(new Option(check));
  form.oninput = draw;
  form.onsubmit = (event) => event.preventDefault();
  form.onreset = () => setTimeout(draw); // the fields change only after the event
  form.hidden = false;
  dialog.onclick = ({ target, clientX: x, clientY: y }) => {
    const box = dialog.getBoundingClientRect();
    const outside = x < box.left || x > box.right || y < box.top || y > box.bottom;
    if (target === dialog && outside) dialog.close();
  };
  draw();
}

start();
