function render({ model, el: host }) {
  const [kernel, log] = [connect(model), el("div", { class: "log" })];
  const input = textBox({ "aria-label": "Message", placeholder: "A message. Enter sends it; Shift+Enter starts a new line." }, ask);
  const send = el("button", { class: "main", onclick: ask }, "Send");
  const stop = el("button", { onclick: () => kernel.call({ type: "stop" }) }, "Stop");
  const clear = el("button", { onclick: () => kernel.call({ type: "clear" }) }, "Clear");
  const key = el("div", { class: "key quiet" }, "likely", el("i"), "unlikely. Click a token to branch from it.");
  const modes = ["Text", "Tokens"].map((label) => el("button", { onclick: () => setMode(label === "Tokens") }, label));
  const bar = el("div", { class: "spread" }, el("div", { class: "toggle" }, modes), key);
  const undoable = el("span");
  const undo = el("div", { class: "notice" }, undoable, link("Bring it back", () => kernel.call({ type: "undo" })));
  const tray = pictureTray(model, kernel);
  const line = el("div", { class: "row" }, input, tray.buttons, send, stop, clear);
  const root = panel("chat", "Chat", model, log, bar, undo, kernel.node, tray.node, line, controls(model), fileRow(model, kernel));
  const tip = alternatives(root);
  let [views, sending, last, frame] = [new Map(), false, undefined, 0];

  function setMode(tokens) {
    log.classList.toggle("tokens", tokens);
    modes.forEach((button, index) => button.setAttribute("aria-pressed", tokens === (index === 1)));
    key.hidden = !tokens;
  }

  function drawButtons() {
    const busy = sending || !!last?.busy;
    [send.disabled, stop.disabled, clear.disabled] = [busy, !busy, !last];
  }

  // The text stays in its box until the kernel has it, so that nothing is lost if it never does.
  async function ask() {
    const question = input.value;
    if (send.disabled || !(question.trim() || model.get("attached").length)) return;
    sending = true;
    drawButtons();
    await tray.settled();
    const { ok } = await kernel.call({ type: "ask", question });
    if (ok && input.value.startsWith(question)) input.value = input.value.slice(question.length);
    sending = false;
    giveBack();
    drawButtons();
    log.scrollTop = log.scrollHeight;
  }

  function giveBack() {
    const { returned } = JSON.parse(model.get("notice"));
    if (returned && !input.value.includes(returned)) input.value = input.value ? `${returned}\n${input.value}` : returned;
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
    const [turns, top] = [JSON.parse(model.get("turns")), log.scrollTop];
    last = turns.at(-1);
    views = new Map(turns.map((turn) => [turn.id, views.get(turn.id) ?? turnView(turn.id, kernel)]));
    for (const turn of turns) views.get(turn.id).replace(turn, { busy: !!last.busy, inspectable: model.get("inspectable") });
    log.replaceChildren(...[...views.values()].map((view) => view.node));
    log.hidden = bar.hidden = !last;
    log.scrollTop = top;
    tip.close();
    drawButtons();
  }

  function drawNews() {
    const news = JSON.parse(model.get("news"));
    if (last?.busy && last.id === news.id) views.get(news.id).add(news);
  }

  log.onmouseover = (event) => log.matches(".tokens") && tip.show(event.target, false);
  log.onclick = (event) => log.matches(".tokens") && !last.busy && getSelection().isCollapsed && tip.show(event.target, true);
  log.onmouseleave = tip.leave;
  root.append(tip.node);
  tray.listen(root);
  host.append(root);
  setMode(false);
  follow(model, ["turns", "inspectable"], () => keepingToTheEnd(drawTurns));
  follow(model, ["news"], () => keepingToTheEnd(drawNews));
  follow(model, ["notice"], giveBack);
  follow(model, ["undoable"], () => ([undoable.textContent, undo.hidden] = [model.get("undoable"), !model.get("undoable")]));
}

export default { initialize, render };
