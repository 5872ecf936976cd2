// A grid of cells by two of their keys. It is one stop for Tab, and the arrows move inside it.
const ROWS_UNDER_A_HEAD = 25;
const ROWS_IN_A_LEAP = 10;

// Only all is 100%, and only none is 0%.
function percent(part, whole) {
  if (part === 0 || part === whole) return (100 * part) / whole;
  return Math.min(Math.max(Math.round((100 * part) / whole), 1), 99);
}

// The share counts `all` of an entry's cells, so that hiding a status does not change it.
function entry(title, all, view) {
  const cells = all?.filter(view.isShown) ?? [];
  if (!cells.length) {
    return make("td", { title: all ? "hidden by the filters" : "no such cell" }, all ? "" : "·");
  }
  const { text, className, words } = lookOf(cells);
  const share = percent(all.filter(passes).length, all.length);
  const error = view.showsErrors && leastAccurate(cells).error_text;
  const ran = all.some((cell) => cell.status !== "not-run");
  const figure = view.showsErrors ? error : ran && share < 100 && `\u2713${share}%`;
  const label = `${title}: ${words}. ${tally(all)}${error ? `. Error over bound ${error}` : ""}`;
  const onclick = () => showDetails(title, cells, tally(all));
  const control = make(
    "button",
    { type: "button", className, title: label, ariaLabel: label, tabIndex: -1, onclick },
    error && cells.every(passes) ? "" : text,
    figure && make("span", {}, ` ${figure}`),
  );
  control.style.setProperty("--share", `${share}%`);
  return make("td", {}, control);
}

function errorBar(cells) {
  const { error, error_text: text, status } = leastAccurate(cells);
  if (!error) return make("td", {});
  const fill = make("span", {});
  fill.style.width = `${100 * Math.min(error, 1)}%`;
  const kind = error <= 1 ? "" : ["wrong", "crash"].includes(status) ? "over" : "excused";
  return make("td", { className: "error" }, make("span", { className: `bar ${kind}` }, fill), text);
}

function grid(name, cells, [rowKey, columnKey], titleOf, view) {
  const hasErrors = rowKey === "op";
  const inUse = groupBy(cells.filter(view.isShown), columnKey);
  const columns = DTYPES.filter((dtype) => inUse.has(dtype));
  const head = (text, title = "") => make("th", { scope: "col", title }, text);
  const rows = [...groupBy(cells, rowKey)]
    .filter(([, row]) => row.some(view.isShown))
    .map(([key, row]) => {
      const entries = groupBy(row, columnKey);
      return make(
        "tr",
        {},
        make("th", { scope: "row" }, rowKey === "op" ? key : report.dtypes[key]),
        columns.map((dtype) => entry(titleOf(key, dtype), entries.get(dtype), view)),
        hasErrors && errorBar(row.filter(view.isShown)),
      );
    });
  const table = make("table", { role: "grid", ariaLabel: name });
  for (let first = 0; first < rows.length; first += ROWS_UNDER_A_HEAD) {
    const heads = [head(rowKey), columns.map((dtype) => head(report.dtypes[dtype], dtype))];
    const top = make("tr", {}, heads, hasErrors && head("error / bound"));
    table.append(make("tbody", {}, top, rows.slice(first, first + ROWS_UNDER_A_HEAD)));
  }
  return withArrowKeys(make("div", { className: "grid" }, table), rows);
}

function withArrowKeys(scroller, rows) {
  const entriesIn = (row) => [...row.querySelectorAll("button")];
  const columnOf = (control) => control.parentElement.cellIndex;
  let current = entriesIn(rows[0])[0];
  // It outlasts a row that has no entry there, as a text editor's column does.
  let column = columnOf(current);
  current.tabIndex = 0;

  scroller.addEventListener("focusin", ({ target }) => {
    if (target === current || !target.matches("button")) return;
    [current.tabIndex, target.tabIndex] = [-1, 0];
    [current, column] = [target, columnOf(target)];
  });
  scroller.addEventListener("keydown", (event) => {
    if (event.altKey || event.metaKey || event.shiftKey) return;
    const row = current.closest("tr");
    const [along, kept] = [entriesIn(row), column];
    const distance = (control) => Math.abs(columnOf(control) - kept);
    const down = (count) => {
      const place = Math.min(Math.max(rows.indexOf(row) + count, 0), rows.length - 1);
      return entriesIn(rows[place]).reduce((a, b) => (distance(b) < distance(a) ? b : a));
    };
    const leap = { ArrowUp: -1, ArrowDown: 1, PageUp: -ROWS_IN_A_LEAP, PageDown: ROWS_IN_A_LEAP };
    if (event.ctrlKey) Object.assign(leap, { Home: -Infinity, End: Infinity });
    const step = {
      ArrowLeft: along[along.indexOf(current) - 1] ?? current,
      ArrowRight: along[along.indexOf(current) + 1] ?? current,
      Home: along[0],
      End: along.at(-1),
    };
    const next = event.key in leap ? down(leap[event.key]) : step[event.key];
    if (!next) return;
    event.preventDefault();
    // The names of the rows stay in place, and must not cover the entry.
    scroller.style.scrollPaddingLeft = `${row.cells[0].offsetWidth + 8}px`;
    // The column of errors takes no focus, so it comes into sight with a row's last entry.
    if (next === step.End) scroller.scrollLeft = scroller.scrollWidth;
    next.focus({ preventScroll: true });
    next.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (event.key in leap) column = kept;
  });
  return scroller;
}
