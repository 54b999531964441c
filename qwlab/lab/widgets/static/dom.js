// Every widget's script starts with this one. Text enters the page as text nodes. The one exception is a reply's
// Markdown, which markdown.py has made safe.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

function panel(name, title, model, ...children) {
  const source = el("span", { class: "quiet" });
  const node = el(
    "div",
    { class: `qwlab qwlab-${name} mathjax_ignore tex2jax_ignore`, "data-lm-suppress-shortcuts": "true" },
    el("header", {}, el("b", {}, title), source),
    children,
  );
  follow(model, ["source"], () => (source.textContent = model.get("source") ?? "Computed from the model's config.json, with no GPU"));
  // The notebook's shortcuts are off in here, or typing would run them. Saving is handed on to it. JupyterLab still
  // cancels what the browser does on Enter, so that is done here.
  node.onkeydown = (event) => {
    const { key, code, keyCode, ctrlKey, metaKey, shiftKey, target } = event;
    if (key === "Enter" && target.matches("button, summary")) return event.preventDefault(), target.click();
    if (key === "Enter" && target.matches("[type=number]")) return target.blur(), target.focus();
    if (key.toLowerCase() !== "s" || !(ctrlKey || metaKey)) return;
    event.preventDefault();
    node.parentNode.dispatchEvent(new KeyboardEvent("keydown", { key, code, keyCode, ctrlKey, metaKey, shiftKey, bubbles: true }));
  };
  node.onpointerenter = () => model.get("source") && trySending(model, { type: "look" }); // has a new engine been loaded?
  return node;
}

function trySending(model, message) {
  try {
    model.send(message);
  } catch {
    // The kernel is gone, which `connect` shows.
  }
}

// Requests to the kernel. `call` resolves to {ok, answer} once it has heard; `node` shows notices, and any wait.
function connect(model) {
  const node = el("div", { class: "text notice", role: "alert" });
  const waiting = new Map();
  let [gone, late] = [false, false];
  function draw() {
    const notice = JSON.parse(model.get("notice"));
    late &&= waiting.size > 0;
    node.textContent = notice.text ?? "";
    if (late) node.textContent = "Waiting for the kernel, which is running a cell. This goes ahead when that ends.";
    if (gone) node.textContent = "The kernel has restarted, and this widget with it. Copy what you need from here, then run the cells again.";
    node.classList.toggle("bad", gone || (!late && !!notice.failed));
    node.hidden = !node.textContent;
  }
  model.on("msg:custom", (message) => {
    if (message.type !== "heard") return;
    waiting.get(message.ticket)?.(message);
    waiting.delete(message.ticket);
    gone = false;
    draw();
  });
  model.on("comm_live_update", () => {
    gone = true;
    for (const resolve of waiting.values()) resolve({ ok: false });
    waiting.clear();
    draw();
  });
  follow(model, ["notice"], draw);
  const call = (message) =>
    new Promise((resolve) => {
      const ticket = Math.random();
      if (gone) resolve({ ok: false });
      else waiting.set(ticket, resolve);
      trySending(model, { ...message, ticket });
      setTimeout(() => waiting.has(ticket) && ((late = true), draw()), 700);
    });
  return { node, call };
}

// After a reload JupyterLab no longer knows which output an update is for, so look for its mark.
function initialize({ model }) {
  model.on("msg:custom", ({ type, mark, output }) => {
    if (type !== "output") return;
    for (const { outputs } of model.widget_manager?.context?.model.cells ?? []) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        if (outputs.get(index).metadata.qwlab === mark) outputs.set(index, output);
      }
    }
  });
}

// Enter submits, and Shift+Enter starts a new line. JupyterLab cancels the browser's own handling of the latter.
function textBox(attributes, submit) {
  const input = el("textarea", { rows: 2, ...attributes });
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (event.shiftKey) document.execCommand("insertText", false, "\n");
    else submit();
  };
  return input;
}

const link = (label, onclick, attributes = {}) => el("button", { class: "link", onclick, ...attributes }, label);
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`);
// A token with its blank space and control characters in view.
const visible = (text) =>
  text
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/^ +| +$/g, (blank) => "·".repeat(blank.length))
    .replace(/[\p{Cc}\p{Cf}\p{Co}]|[^\P{Z} ]/gu, (hidden) => {
      const hex = hidden.codePointAt(0).toString(16);
      return hex.length <= 2 ? `\\x${hex.padStart(2, "0")}` : `\\u${hex}`;
    });
const meter = (share) => el("i", { class: "meter" }, el("i", { style: `width: ${100 * (share ?? 0)}%` }));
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
