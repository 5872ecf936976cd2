// Small elements. Text reaches the page only as text nodes and attribute values, never as markup.
const LISTED_AT_FIRST = 12;
const LISTED_NEXT = 100;

const number = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const present = (parts) => parts.flat(Infinity).filter(Boolean);
const byId = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...present(children));
  return element;
}

const note = (...parts) => make("p", { className: "note" }, parts);
const button = (text, onclick) => make("button", { type: "button", onclick }, text);
const section = (id, title, ...parts) => make("section", { id }, make("h2", {}, title), parts);

function facts(pairs) {
  const row = ([name, value]) => [
    make("dt", {}, name),
    make("dd", {}, value instanceof Node ? value : String(value)),
  ];
  return make("dl", {}, pairs.filter(([, value]) => value !== undefined).map(row));
}

// The body is built on the first opening, since an audit has thousands of these.
function item(heading, body, open = false) {
  const details = make("details", { className: "item", open }, make("summary", {}, heading));
  const fill = () => details.children.length === 1 && details.append(...present(body()));
  if (open) fill();
  details.addEventListener("click", fill);
  return details;
}

function list(things, draw) {
  let shown = 0;
  const more = button("", () => extend()[0].querySelector("summary").focus());
  more.className = "more";
  const box = make("div", {}, more);
  function extend() {
    const next = things.slice(shown, shown + (shown ? LISTED_NEXT : LISTED_AT_FIRST));
    const items = next.map((thing, n) => draw(thing, shown + n));
    shown += next.length;
    more.before(...items);
    more.textContent = `Show more (${number(things.length - shown)} left)`;
    more.hidden = shown >= things.length;
    return items;
  }
  extend();
  return box;
}

function copyButton(label, source) {
  const outcome = make("output", {});
  async function copy() {
    try {
      await navigator.clipboard.writeText(source.textContent);
      outcome.value = "Copied";
    } catch {
      // A page that is served over plain HTTP, or shown in a frame, has no such clipboard.
      getSelection().selectAllChildren(source);
      outcome.value = document.execCommand("copy") ? "Copied" : "Selected: now copy it";
    }
  }
  const control = button(label, copy);
  control.onblur = () => (outcome.value = "");
  return make("span", { className: "copy" }, control, outcome);
}

// A block takes the focus so that the keyboard can scroll it.
function block(kind, title, text, copyLabel) {
  if (!text) return null;
  const content = make("pre", { className: kind, tabIndex: 0 }, text);
  const copy = copyLabel && copyButton(copyLabel, content);
  return [make("p", { className: "caption" }, make("b", {}, title), copy), content];
}
