// The parts of the page, which are drawn again whenever a filter changes.
function opsSection(view) {
  const sample = mark({ ...look("missing"), text: "M \u271380%" });
  const figure = view.showsErrors
    ? "their worst error over bound. "
    : ["after a tick the share that pass: in ", sample, " four in five do. "];
  return section(
    "ops",
    "Ops by dtypes",
    note(
      "An entry gives the gravest status among its cells, and ",
      figure,
      "Open one with a click, or with the arrow keys and Enter. A dot means no such cell.",
    ),
    note(
      "Error over bound must not pass 1, though correct rounding can come close. ",
      "It is inf for a stray NaN, an exception, or a result that had to be exact.",
      report.summary.differs && " A striped bar is an error that is excused.",
    ),
    grid("Ops by dtypes", view.cells, ["op", "dtype"], (op, dtype) => `${op}, ${dtype}`, view),
  );
}

function pairsSection(view) {
  const grids = Object.entries(SECOND_DTYPES).flatMap(([key, role]) =>
    [...groupBy(view.cells.filter((cell) => cell[key]), "op")]
      .filter(([, cells]) => cells.some(view.isShown))
      .map(([op, cells]) => {
        const name = `${op}: dtype by ${role}`;
        const titleOf = (dtype, other) => `${op}, ${dtype}, ${role} ${other}`;
        const table = grid(name, cells, ["dtype", key], titleOf, view);
        return make("div", {}, make("h3", {}, name), table);
      }),
  );
  return grids.length && section("second", "Pairs of dtypes", make("div", { id: "pairs" }, grids));
}

function faultSections(shown) {
  const findings = findingsAmong(shown);
  // A notice says once why they did not run.
  const isAccountedFor = (cell) =>
    findingsOf.get(cell.id).length || (cell.status === "not-run" && whyNotRun);
  const others = worstFirst(shown.filter((cell) => !passes(cell) && !isAccountedFor(cell)));
  const title = `${findings.length ? "Other cells" : "Cells"} that do not pass`;
  const lacks = report.lacks.map(([dtypes, names]) =>
    make("p", {}, names, make("small", {}, ` in ${dtypes}`)),
  );
  return present([
    findings.length && section("findings", "Findings", list(findings, findingItem)),
    others.length && section("failures", title, list(others, (cell) => cellItem(cell))),
    lacks.length && section("lacks", "Kernels that it still lacks", lacks),
  ]);
}

// The address holds the filters, so a link moves the focus itself.
function linkTo(part) {
  const heading = part.querySelector("h2");
  heading.tabIndex = -1;
  const onclick = (event) => {
    event.preventDefault();
    (part.querySelector("summary, [tabindex='0']") ?? heading).focus({ preventScroll: true });
    part.scrollIntoView();
  };
  return make("a", { href: location.hash || "#", onclick }, heading.textContent);
}

function draw() {
  const view = currentView();
  const shown = view.cells.filter(view.isShown);
  const main = document.querySelector("main");
  byId("shown").value = `${number(shown.length)} of ${counted(report.cells.length, "cell")} shown`;
  if (shown.length) {
    const faults = faultSections(shown);
    const side = faults.length && make("div", { id: "side" }, faults);
    main.replaceChildren(...present([side, opsSection(view), pairsSection(view)]));
  } else {
    main.replaceChildren(note("No cell matches these filters."));
  }
  const links = [...main.querySelectorAll("section")].map(linkTo);
  document.querySelector("nav").replaceChildren(...links);
}

function start() {
  const { cases, seconds } = report.summary;
  const { traceback, ...environment } = report.environment;
  const notice = ([lead, text]) => make("p", {}, make("b", {}, lead), ` ${text}`);
  const notices = [report.notices.map(notice), block("traceback", "Traceback", traceback)];
  byId("summary").append(` (${counted(cases, "case")}, ${seconds.toFixed(1)} s)`);
  byId("notices").append(...present(notices));
  byId("environment").append(facts(Object.entries(environment)));
  startFilters(draw);
}

start();
