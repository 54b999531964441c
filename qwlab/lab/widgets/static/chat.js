const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const quoted = (text) => JSON.stringify(text);

function turnView(turn) {
  const thought = el("div", { class: "text quiet" });
  const folded = el("details", { hidden: true }, el("summary", {}, "Thinking"), thought);
  const answer = el("div", { class: "text answer" });
  const bar = el("progress", { hidden: true });
  const status = el("span", { role: "status" });
  const question = el("div", { class: "text question" }, turn.question);
  const node = el("div", { class: "turn" }, question, folded, answer, el("div", { class: "status quiet" }, bar, status));
  let count = 0;

  function add({ at, spans, status: words, share, failed }) {
    if (at > count) answer.append("… "); // the page was opened in mid-reply; the reply's end fills the gap
    for (const span of spans.slice(Math.max(count - at, 0))) {
      const [text, thinking, probability] = span;
      const token = el("span", probability != null ? { class: "token", style: `--doubt: ${1 - probability}` } : {}, text);
      token.span = span;
      (thinking ? thought : answer).append(token);
      if (thinking && text) folded.hidden = false;
    }
    count = Math.max(count, at + spans.length);
    status.textContent = words;
    status.className = failed ? "error" : "";
    bar.hidden = share == null;
    bar.value = share ?? 0;
  }

  function replace(whole) {
    thought.replaceChildren();
    answer.replaceChildren();
    count = 0;
    add({ ...whole, at: 0 });
  }

  return { node, add, replace };
}

function controls(model) {
  const inputs = {};
  const set = (name, value) => choose(model, "controls", name, value);
  const slider = (name, label, min, max) => {
    const shown = el("span");
    const input = el("input", { type: "range", min, max, step: 0.05, oninput: () => set(name, Number(input.value)) });
    inputs[name] = (value) => ([input.value, shown.textContent] = [value, value.toFixed(2)]);
    return field(label, el("span", { class: "row" }, input, shown));
  };
  const count = (name, label, placeholder) => {
    const input = el("input", { type: "number", min: 0, placeholder });
    input.onchange = () => set(name, input.value === "" ? (name === "top_k" ? 0 : null) : Number(input.value));
    inputs[name] = (value) => (input.value = name === "top_k" ? value || "" : (value ?? ""));
    return field(label, input);
  };
  const thinking = el(
    "select",
    { onchange: () => set("thinking", JSON.parse(thinking.value)) },
    Object.entries({ null: "default", true: "on", false: "off" }).map(([value, name]) => el("option", { value }, name)),
  );
  inputs.thinking = (value) => (thinking.value = JSON.stringify(value ?? null));
  const node = el(
    "div",
    { class: "controls" },
    slider("temperature", "Temperature", 0, 2),
    slider("top_p", "Top-p", 0.05, 1),
    count("top_k", "Top-k", "all"),
    count("max_new_tokens", "Max tokens", "default"),
    count("seed", "Seed", "random"),
    field("Thinking", thinking),
    count("thinking_budget", "Thinking budget", "none"),
  );
  follow(model, ["controls"], () => Object.entries(model.get("controls")).forEach(([name, value]) => inputs[name]?.(value)));
  return node;
}

function showAlternatives(tip, root, token) {
  tip.hidden = token.span?.[2] == null;
  if (tip.hidden) return;
  const [text, , probability, likeliest] = token.span;
  const rows = likeliest.some(([other]) => other === text) ? likeliest : [...likeliest, [text, probability]];
  tip.replaceChildren(
    ...rows.flatMap(([other, share]) => [
      el(other === text ? "b" : "span", {}, quoted(other)),
      el("i", { style: `width: ${Math.max(60 * share, 1)}px` }),
      el("span", {}, percent(share)),
    ]),
  );
  const [box, around] = [token.getClientRects()[0], root.getBoundingClientRect()];
  const below = box.bottom + 4 + tip.offsetHeight <= around.bottom;
  tip.style.left = `${Math.max(Math.min(box.left - around.left, around.width - tip.offsetWidth - 8), 0)}px`;
  tip.style.top = `${(below ? box.bottom + 4 : box.top - 4 - tip.offsetHeight) - around.top}px`;
}

function render({ model, el: host }) {
  const [log, tip] = [el("div", { class: "log" }), el("div", { class: "tip", role: "tooltip", hidden: true })];
  const input = el("textarea", { rows: 2, "aria-label": "Message", placeholder: "A message. Enter sends it; Shift+Enter starts a new line." });
  const send = el("button", { class: "main", onclick: ask }, "Send");
  const stop = el("button", { onclick: () => model.send({ type: "stop" }) }, "Stop");
  const clear = el("button", { onclick: () => model.send({ type: "clear" }) }, "Clear");
  const key = el("div", { class: "key quiet" }, "likely", el("i"), "unlikely. Hover over a token for its alternatives.");
  const root = panel("chat", "Chat", model.get("source"), log, key, el("div", { class: "row" }, input, send, stop, clear), controls(model), tip);
  let [views, typed, last, frame] = [new Map(), "", undefined, 0];

  function ask() {
    if (send.disabled || !input.value.trim()) return;
    [typed, input.value, send.disabled] = [input.value, "", true];
    model.send({ type: "ask", question: typed });
    log.scrollTop = log.scrollHeight;
  }

  // Measuring lays out the whole reply. Doing so once a frame, not once a message, lets a page that is behind catch up.
  function keepingToTheEnd(change) {
    if (!frame) {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      frame = requestAnimationFrame(() => {
        frame = 0;
        if (atEnd) log.scrollTop = log.scrollHeight;
      });
    }
    change();
  }

  function drawTurns() {
    const turns = JSON.parse(model.get("turns"));
    last = turns.at(-1);
    views = new Map(turns.map((turn) => [turn.id, views.get(turn.id) ?? turnView(turn)]));
    for (const turn of turns) views.get(turn.id).replace(turn);
    log.replaceChildren(...[...views.values()].map((view) => view.node));
    [send.disabled, stop.disabled, clear.disabled] = [!!last?.busy, !last?.busy, !last];
    log.hidden = key.hidden = !last;
    tip.hidden = true;
    if (last?.failed && !input.value) input.value = typed;
    if (!last?.busy) typed = "";
  }

  function drawNews() {
    const news = JSON.parse(model.get("news"));
    if (last?.busy && last.id === news.id) views.get(news.id).add(news);
  }

  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask();
  };
  log.onmouseover = (event) => showAlternatives(tip, root, event.target);
  log.onmouseleave = () => (tip.hidden = true);
  host.append(root);
  follow(model, ["turns"], () => keepingToTheEnd(drawTurns));
  follow(model, ["news"], () => keepingToTheEnd(drawNews));
}

export default { render };
