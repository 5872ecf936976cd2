// Findings, cells and failed cases in full, and the dialog that holds them.
const dialog = document.querySelector("dialog");

function failureParts(failure, leading = []) {
  const withCopy = ([name, value]) => {
    if (name !== "rerun") return [name, value];
    const command = make("code", {}, value);
    return [name, make("span", {}, command, copyButton("Copy the command", command))];
  };
  return [
    facts([...leading, ...failure.facts.map(withCopy)]),
    block("traceback", "Traceback", failure.traceback),
    block("output", "Output", failure.output),
  ];
}

function cellHeading(cell) {
  const own = lookOf([cell]);
  const cases = counted(cell.cases, "case");
  const remarks = [
    own.words,
    cell.status !== "crash" && cell.failed_cases && `${number(cell.failed_cases)} of ${cases} fail`,
    passes(cell) && cases,
    cell.figure && `error ${cell.figure} times the bound`,
    cell.output && "has output",
  ];
  return [
    mark(own),
    make(
      "span",
      {},
      make("span", { className: "id" }, cell.id),
      make("small", {}, present(remarks).join(", ")),
    ),
  ];
}

function cellItem(cell, open = false) {
  const failedCase = (failure) => [
    make("h3", { className: "id" }, failure.status && mark(look(failure.status)), failure.case),
    make("p", { className: "reason" }, failure.reason),
    failureParts(failure, [["cause", failure.cause]]),
  ];
  const withoutFailures = () =>
    cell.status === "not-run"
      ? note(whyNotRun ?? report.meanings["not-run"])
      : facts([
          ["kernel", cell.kernel],
          ["worst case", cell.worst_case ?? "none: no result had an error"],
        ]);
  const isShown = cell.failures.some((failure) => failure.output === cell.output);
  const body = () => [
    isWaived(cell) && make("p", { className: "waiver" }, `Waived: ${cell.waived}`),
    cell.failures.length ? cell.failures.map(failedCase) : withoutFailures(),
    !isShown && block("output", "Output of the whole cell", cell.output),
  ];
  return item(cellHeading(cell), body, open);
}

// `cells` are those of the finding's cells that are in view, and its one example may be elsewhere.
function findingItem([finding, cells]) {
  const { example } = finding;
  const folded = cells.filter((cell) => finding.folded.has(cell.id));
  const own = cells.filter((cell) => !finding.folded.has(cell.id));
  const waived = cells.filter(isWaived).length;
  const counts = [
    counted(cells.length, "cell"),
    folded.length && `${number(folded.length)} in other ops`,
    waived && `${number(waived)} waived`,
  ];
  const isOf = (id) => `${example.case}/`.startsWith(`${id}/`);
  const source = finding.cells.find(isOf) ?? example.case;
  const subject = finding.script ? "The example and its script are" : "The example is";
  const opener = (text, chosen) =>
    !dialog.open && chosen.length && button(text, () => showDetails(finding.cause, chosen));
  const body = () => [
    make("p", { className: "reason" }, finding.reason),
    !cells.some((cell) => isOf(cell.id)) &&
      make("p", { className: "elsewhere" }, `${subject} from another cell, ${source}.`),
    block("script", "Script", finding.script, "Copy the script"),
    failureParts(example, [["example", example.case]]),
    folded.length &&
      make(
        "p",
        { className: "through" },
        `These ops call it, and fail through it: ${[...groupBy(folded, "op").keys()].join(", ")}.`,
      ),
    make(
      "p",
      { className: "openers" },
      opener("Show the cells", own),
      opener("Show those of other ops", folded),
    ),
  ];
  const small = make("small", {}, present(counts).join(", "));
  const symbol = mark(look(finding.status, { waived: waived === cells.length }));
  return item([symbol, make("span", {}, finding.cause, small)], body);
}

function showDetails(title, cells, summary = tally(cells)) {
  const findings = findingsAmong(cells);
  const parts = [
    make("p", { id: "tally" }, summary),
    findings.length && [make("h3", {}, "Findings"), list(findings, findingItem)],
    make("h3", {}, "Cells, the worst first"),
    list(worstFirst(cells), (cell, place) => cellItem(cell, place === 0)),
  ];
  byId("details-title").textContent = title;
  byId("details").replaceChildren(...present(parts));
  dialog.showModal();
  dialog.scrollTop = 0;
}

dialog.onclick = ({ target, clientX: x, clientY: y }) => {
  const box = dialog.getBoundingClientRect();
  const outside = x < box.left || x > box.right || y < box.top || y > box.bottom;
  if (target === dialog && outside) dialog.close();
};
