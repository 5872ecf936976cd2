// The legend and the filters. Their state is kept in the address, for Back, reloads and links.
const form = byId("filters");
const FIELDS = ["op", "dtype", "check"];
const FOLDED = "Failed cells whose op only calls a faulty one.";
const WAIVED = "Failed cells that are known, and do not fail the run.";

const statusBoxes = () => [...form.querySelectorAll("[name=status]")];

function legendLine(symbol, name, count, meaning) {
  const box = { type: "checkbox", name: "status", value: name, defaultChecked: true };
  return make(
    "label",
    {},
    make("input", { ...box, disabled: !count }),
    mark(symbol),
    make("span", {}, make("b", {}, `${name} ${number(count)}`), make("small", {}, meaning)),
  );
}

function fillForm() {
  const [waived, folded] = [isWaived, isFolded].map((is) => report.cells.filter(is).length);
  const lines = [
    Object.entries(report.meanings).map(([status, meaning]) =>
      legendLine(look(status), status, report.summary[status], meaning),
    ),
    folded && legendLine(look("wrong", { folded }), "folded", folded, FOLDED),
    waived && legendLine(look("wrong", { waived }), "waived", waived, WAIVED),
  ];
  byId("statuses").append(...present(lines));
  const inUse = new Set(report.cells.flatMap(dtypesOf));
  form.elements.dtype.append(...DTYPES.filter((d) => inUse.has(d)).map((d) => new Option(d)));
  for (const [check] of groupBy(report.cells, "check")) form.elements.check.add(new Option(check));
  form.hidden = false;
}

const hiddenStatuses = () => statusBoxes().flatMap((box) => (box.checked ? [] : [box.value]));

// `cells` have the chosen ops, dtype and check. Those that are shown have a chosen status too.
function currentView() {
  const [op, dtype, check] = FIELDS.map((name) => form.elements[name].value);
  const words = op.toLowerCase().split(/[\s,]+/).filter(Boolean);
  const hidden = new Set(hiddenStatuses());
  return {
    cells: report.cells.filter(
      (cell) =>
        (!words.length || words.some((word) => cell.op.includes(word))) &&
        (!dtype || dtypesOf(cell).includes(dtype)) &&
        (!check || cell.check === check),
    ),
    isShown: (cell) =>
      !hidden.has(cell.status) &&
      !(hidden.has("waived") && isWaived(cell)) &&
      !(hidden.has("folded") && isFolded(cell)),
    showsErrors: form.elements.ratios.checked,
  };
}

function writeAddress() {
  const state = [
    ...FIELDS.map((name) => [name, form.elements[name].value]),
    ["hide", hiddenStatuses().join(" ")],
    ["errors", form.elements.ratios.checked ? "1" : ""],
  ];
  const address = new URL(location);
  address.hash = new URLSearchParams(state.filter(([, value]) => value));
  try {
    history.replaceState(null, "", address);
  } catch {
    // A sandboxed frame has no address to keep them in, and the filters work all the same.
  }
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const name of FIELDS) {
    const field = form.elements[name];
    field.value = state.get(name) ?? "";
    if (field.selectedIndex === -1) field.value = "";
  }
  const hidden = (state.get("hide") ?? "").split(" ");
  for (const box of statusBoxes()) box.checked = box.disabled || !hidden.includes(box.value);
  form.elements.ratios.checked = state.has("errors");
}

function startFilters(draw) {
  const changed = () => {
    writeAddress();
    draw();
  };
  const arrived = () => {
    readAddress();
    draw();
  };
  fillForm();
  form.oninput = changed;
  form.onreset = () => setTimeout(changed); // the fields change only after the event
  form.onsubmit = (event) => event.preventDefault();
  addEventListener("hashchange", arrived);
  arrived();
}
