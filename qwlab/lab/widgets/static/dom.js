// Every widget's script starts with this one. Text only ever enters the page as text nodes, never as HTML.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const panel = (name, title, source, ...children) =>
  el(
    "div",
    { class: `qwlab qwlab-${name} mathjax_ignore tex2jax_ignore`, "data-lm-suppress-shortcuts": "true" },
    el("header", {}, el("b", {}, title), el("span", { class: "quiet" }, source)),
    children,
  );

const field = (label, ...children) => el("label", { class: "field" }, el("span", { class: "quiet" }, label), children);

const whole = (value) => Math.round(value).toLocaleString("en-US");
const number = (value) => (Math.abs(value) >= 100 ? whole(value) : String(Number(value.toPrecision(3))));
const size = (bytes) => (Math.abs(bytes) >= 2 ** 30 ? `${number(bytes / 2 ** 30)} GiB` : `${number(bytes / 2 ** 20)} MiB`);

// Sets one key of a trait that is a dictionary.
function choose(model, trait, key, value) {
  model.set(trait, { ...model.get(trait), [key]: value });
  model.save_changes();
}

// Calls `draw` now and whenever one of the traits changes.
function follow(model, traits, draw) {
  for (const trait of traits) model.on(`change:${trait}`, draw);
  draw();
}
