// The report, and what can be said of any group of its cells.
const report = JSON.parse(byId("report").textContent);
const STATUSES = Object.keys(report.marks); // the gravest first
const DTYPES = Object.keys(report.dtypes);
const SECOND_DTYPES = { index_dtype: "index", with_dtype: "second operand", to_dtype: "target" };

const findingsOf = new Map(report.cells.map((cell) => [cell.id, []]));
for (const finding of report.findings) {
  for (const id of finding.cells) findingsOf.get(id)?.push(finding);
  finding.folded = new Set(finding.folded);
}
const whyNotRun = report.environment.unavailable ?? report.environment.stopped;

const passes = (cell) => cell.status === "pass";
const isFolded = ({ id }) =>
  findingsOf.get(id).length > 0 && findingsOf.get(id).every(({ folded }) => folded.has(id));
const isWaived = (cell) => cell.waived !== undefined;
const gravity = (cell) => STATUSES.indexOf(cell.status);
const dtypesOf = (cell) => present([cell.dtype, Object.keys(SECOND_DTYPES).map((k) => cell[k])]);
const total = (cells, key) => cells.reduce((sum, cell) => sum + cell[key], 0);
const leastAccurate = (cells) => cells.reduce((a, b) => ((b.error ?? 0) > (a.error ?? 0) ? b : a));
const worstFirst = (cells) =>
  [...cells].sort(
    (a, b) =>
      gravity(a) - gravity(b) || isWaived(a) - isWaived(b) || (b.error ?? 0) - (a.error ?? 0),
  );

function groupBy(cells, key) {
  const groups = new Map();
  for (const cell of cells) {
    if (!groups.has(cell[key])) groups.set(cell[key], []);
    groups.get(cell[key]).push(cell);
  }
  return groups;
}

// Each finding that has any of these cells, with those that it has. Known failures come last.
function findingsAmong(cells) {
  const groups = new Map(report.findings.map((finding) => [finding, []]));
  for (const cell of cells) {
    for (const finding of findingsOf.get(cell.id)) groups.get(finding).push(cell);
  }
  const found = [...groups].filter(([, own]) => own.length);
  return found.sort(([, a], [, b]) => a.every(isWaived) - b.every(isWaived));
}

// A failure that needs no work of its own is hollow.
function look(status, { waived = false, folded = false } = {}) {
  const letter = report.marks[status] + (folded ? "*" : "");
  return {
    text: waived ? `(${letter})` : letter,
    className: `mark ${status}${waived || folded ? " hollow" : ""}`,
    words: present([status, folded && "only through another op", waived && "waived"]).join(", "),
  };
}

function lookOf(cells) {
  const { status } = cells.reduce((a, b) => (gravity(b) < gravity(a) ? b : a));
  const failed = cells.filter((cell) => !passes(cell));
  const [waived, folded] = [isWaived, isFolded].map((is) => failed.length && failed.every(is));
  return look(status, { waived, folded });
}

const mark = ({ text, className, words }) => make("span", { className, title: words }, text);

function tally(cells) {
  const [passed, cases] = [cells.filter(passes).length, total(cells, "cases")];
  const ofCells = `${number(passed)} of ${counted(cells.length, "cell")} pass`;
  // A process that died took its count of cases with it.
  if (!cases || cells.some((cell) => cell.status === "crash")) return ofCells;
  const passedCases = Math.max(cases - total(cells, "failed_cases"), 0);
  return `${ofCells}, and ${number(passedCases)} of ${counted(cases, "case")}`;
}
