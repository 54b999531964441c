function lensTable(grid, act) {
  const layers = [...grid.cells.keys()].reverse();
  const heading = (label, texts, kind) => el("tr", {}, el("th", { style: "width: 62px" }, label), grid.read.map((_, column) => el("th", { class: kind, title: texts[column] }, visible(texts[column] ?? ""))));
  const line = (layer) =>
    el(
      "tr",
      {},
      el("th", {}, `${String(layer).padStart(2)} ${grid.mixers[layer] === "delta" ? "delta" : "attn"}`),
      grid.cells[layer].map(([text, share], column) =>
        el(
          "td",
          {
            class: `${share > 0.65 ? "sure" : ""} ${text === grid.next[column] ? "right" : ""}`,
            style: `--p: ${share}`,
            title: `${visible(text)}: ${percent(share)}`,
            "data-cell": `${grid.start + column},${layer}`,
            onclick: () => act("select", grid.start + column, layer),
          },
          visible(text.replace(/^ (?=\S)/, "")),
        ),
      ),
    );
  const head = el("thead", {}, heading("read", grid.read, "read"), heading("next", grid.next));
  return el("table", { style: `min-width: ${68 + 58 * grid.read.length}px` }, head, el("tbody", {}, layers.map(line)));
}

function render({ model, el: host }) {
  const [kernel, view] = [connect(model), {}];
  const act = (type, ...given) => kernel.call({ type, arguments: given });
  const [grid, cell, comparison] = ["grid", "cell", "comparison"].map((name) => () => JSON.parse(model.get(name)));
  const submit = () => input.value && act("show", input.value);
  const input = textBox({ rows: 1, "aria-label": "Text", placeholder: "A text to inspect" }, submit);
  const [prose, lens] = [el("div", { class: "text prose" }), el("div", { class: "lens", tabindex: 0, "aria-label": "The logit lens" })];
  const slider = el("input", { type: "range", class: "slide", min: 0, "aria-label": "Scroll", onchange: () => act("scroll", Number(slider.value)) });
  const position = el("input", { type: "number", min: 0, "aria-label": "Position", onchange: () => position.value && act("select", Number(position.value)) });
  const page = (by) => () => act("scroll", grid().start + by * grid().read.length);
  const [back, forward] = [link("‹ Earlier", page(-1)), link("Later ›", page(1))];
  const [length, title, cards, edits] = [el("span", { class: "quiet" }), el("h5"), el("div", { class: "cards" }), el("div", { class: "stack" })];
  const [bar, status] = [el("progress"), el("span", { role: "status" })];
  const working = el("div", { class: "status quiet" }, bar, status, link("Stop", () => act("stop")));
  const key = el("span", { class: "quiet" }, "Each layer's guess at the next token: bluer is surer, underlined is right.");
  const upper = el("div", { class: "stack" }, prose, el("div", { class: "row" }, back, slider, forward, position, length), lens);
  const lower = el("div", { class: "stack" }, title, cards, edits);
  const line = el("div", { class: "row" }, input, el("button", { class: "main", onclick: submit }, "Inspect"));
  host.append(panel("inspector", "Inspector", model, line, kernel.node, upper, key, working, lower));

  function drawGrid() {
    const shown = grid();
    upper.hidden = lower.hidden = key.hidden = !shown.cells;
    if (!shown.cells) return;
    const token = (text, index) => {
      const at = shown.text_start + index;
      const inView = at >= shown.start && at < shown.start + shown.read.length;
      return el("span", { class: inView ? "in-view" : "", "data-at": at, onclick: () => act("select", at) }, text.replaceAll("\n", "↵\n"));
    };
    const cut = shown.text_start + shown.text.length < shown.length;
    prose.replaceChildren(shown.text_start ? "… " : "", ...shown.text.map(token), cut ? " …" : "");
    lens.replaceChildren(lensTable(shown, act));
    [slider.max, position.max] = [shown.length - shown.read.length, shown.length - 1];
    [slider.value, length.textContent] = [shown.start, `of ${whole(shown.length)}`];
    [back.disabled, forward.disabled] = [shown.start === 0, shown.start >= slider.max];
  }

  function drawCell() {
    const [chosen, shown] = [cell(), grid()];
    if (!chosen.lens || !shown.cells) return;
    for (const node of upper.querySelectorAll(".here")) node.classList.remove("here");
    const [square, word] = [lens.querySelector(`[data-cell="${chosen.position},${chosen.layer}"]`), prose.querySelector(`[data-at="${chosen.position}"]`)];
    if (!square) return; // the grid has moved, and its cell is on the way
    [square, word].forEach((node) => node.classList.add("here"));
    requestAnimationFrame(() => (reveal(lens, square, 38, 70), reveal(prose, word, 20, 0, 24)));
    if (document.activeElement !== position) position.value = chosen.position;
    const part = chosen.position < shown.reply_start ? "" : ", in the reply";
    title.textContent = `Layer ${chosen.layer}, reading “${visible(shown.read[chosen.position - shown.start])}” at ${whole(chosen.position)}${part}`;
    cards.replaceChildren(...cellCards(chosen, comparison().off ?? [], view, act));
  }

  lens.onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    if (!move) return;
    event.preventDefault();
    const [at, layer] = [cell().position + move[0], cell().layer + move[1]];
    if (at >= 0 && at < grid().length && grid().cells[layer]) act("select", at, layer);
  };
  follow(model, ["grid"], drawGrid);
  follow(model, ["grid", "cell", "comparison"], drawCell);
  follow(model, ["comparison"], () => edits.replaceChildren(...(comparison().off ? comparisonCards(comparison(), act) : [])));
  follow(model, ["progress"], () => {
    const progress = JSON.parse(model.get("progress"));
    [working.style.visibility, status.textContent] = [progress.status ? "" : "hidden", progress.status ?? ""];
    if (progress.share == null) bar.removeAttribute("value");
    else bar.value = progress.share;
  });
}

export default { initialize, render };
