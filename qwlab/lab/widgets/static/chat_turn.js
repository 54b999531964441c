// One turn of the chat, and the list of what could stand in a token's place.

function copyButton(text) {
  const button = link("Copy", async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else {
      // A page that is served over plain HTTP from another machine has no clipboard object.
      const box = button.parentNode.appendChild(el("textarea", {}, text()));
      box.select();
      document.execCommand("copy");
      box.remove();
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

function markdownBlock(html) {
  const block = el("div");
  block.innerHTML = html;
  for (const pre of block.querySelectorAll("pre")) {
    const frame = el("div", { class: "code" });
    pre.replaceWith(frame);
    frame.append(pre, copyButton(() => pre.textContent));
  }
  return block;
}

function turnView(id, kernel) {
  const act = (type, more) => kernel.call({ type, id, ...more });
  const [question, editor] = [el("div", { class: "text question" }), el("div", { class: "row", hidden: true })];
  const thought = el("div", { class: "text quiet" });
  const folded = el("details", { hidden: true }, el("summary", {}, "Thinking"), thought);
  const [answer, markdown] = [el("div", { class: "text answer" }), el("div", { class: "markdown" })];
  const [bar, status, actions] = [el("progress", { hidden: true }), el("span", { role: "status" }), el("div", { class: "actions" })];
  const footer = el("div", { class: "spread" }, el("div", { class: "status quiet" }, bar, status), actions);
  const pictures = el("div", { class: "pictures" });
  const node = el("div", { class: "turn" }, pictures, question, editor, folded, answer, markdown, footer);
  let [count, turn] = [0, undefined];

  function add({ at, spans, blocks_at: blocksAt, blocks, status: words, share }) {
    if (at > count) answer.append("… "); // the page was opened in mid-reply; the reply's end fills the gap
    for (const span of spans.slice(Math.max(count - at, 0))) {
      const [text, thinking, probability, steps] = span;
      const chosen = steps.some(([index, taken]) => index === turn.chosen || taken[2] == null);
      const style = probability != null && `--doubt: ${1 - probability}`;
      const token = el("span", steps.length ? { class: chosen ? "token chosen" : "token", style } : {}, text);
      Object.assign(token, { steps, branch: (at, choice) => act("branch", { at, choice }) });
      (thinking ? thought : answer).append(token);
      if (thinking && text) folded.hidden = false;
    }
    count = Math.max(count, at + spans.length);
    while (markdown.children.length > blocksAt) markdown.lastChild.remove();
    while (markdown.children.length < blocksAt) markdown.append(el("div"));
    markdown.append(...blocks.map(markdownBlock));
    status.textContent = words;
    bar.hidden = share == null;
    bar.value = share ?? 0;
  }

  async function edit() {
    const text = turn.shortened ? (await act("question")).answer : turn.question;
    if (text == null) return;
    const open = (on) => ([editor.hidden, question.hidden] = [!on, on]);
    const submit = async () => (await act("edit", { question: box.value })).ok && open(false);
    const box = textBox({ "aria-label": "Edited message" }, submit);
    box.value = text;
    editor.replaceChildren(box, el("button", { class: "main", onclick: submit }, "Ask"), el("button", { onclick: () => open(false) }, "Cancel"));
    open(true);
    box.focus();
  }

  function replace(whole, { busy, inspectable }) {
    turn = whole;
    question.textContent = turn.question;
    pictures.replaceChildren(...turn.pictures.map((src) => el("img", { src, alt: "Sent" })));
    pictures.hidden = !turn.pictures.length;
    thought.replaceChildren();
    answer.replaceChildren();
    count = 0;
    add({ ...turn, at: 0, blocks_at: 0 });
    if (turn.other_model) status.prepend(`By ${turn.other_model}. `);
    const button = (label, onclick, more) => link(label, onclick, { disabled: busy, ...more });
    const versions = [
      button("‹", () => act("switch", { step: -1 }), { "aria-label": "Previous branch" }),
      el("span", { class: "quiet version" }, `${turn.version} of ${turn.versions}`),
      button("›", () => act("switch", { step: 1 }), { "aria-label": "Next branch" }),
    ];
    actions.replaceChildren();
    if (turn.busy) return;
    fill(actions, {}, [
      turn.versions > 1 && versions,
      turn.plain && !turn.other_model && button("Show tokens", () => act("tokens"), { class: "link unfold" }),
      copyButton(() => answer.textContent),
      button("Edit", edit),
      button("Regenerate", () => act("regenerate")),
      inspectable && !turn.other_model && button("Inspect", () => act("inspect")),
      button("Remove", () => act("remove")),
    ]);
  }

  return { node, add, replace };
}

// Hovering shows it, and a click keeps it open to choose from. A character made of several tokens has a column for each.
function alternatives(root) {
  const node = el("div", { class: "tip", role: "tooltip", hidden: true });
  let opened;

  function close() {
    opened?.classList.remove("open");
    [opened, node.hidden] = [undefined, true];
  }

  function show(token, open) {
    if (opened && !open) return;
    close();
    if (!token.steps?.length) return;
    const go = (at, choice) => (close(), token.branch(at, choice));
    const columns = token.steps.map(([at, taken, likeliest], index) =>
      el(
        "div",
        {},
        token.steps.length > 1 && el("div", { class: "quiet" }, `Token ${index + 1} of ${token.steps.length}`),
        (likeliest.some(([id]) => id === taken[0]) ? likeliest : [...likeliest, taken]).map(([id, text, share]) =>
          el(
            "button",
            { class: id === taken[0] ? "choice taken" : "choice", onclick: () => go(at, id) },
            el("span", {}, visible(text)),
            meter(share),
            el("span", {}, share == null ? "typed" : percent(share || 1e-5)),
          ),
        ),
      ),
    );
    const typed = el("input", { type: "text", "aria-label": "Your own text", placeholder: "or your own text" });
    const submit = () => typed.value && go(token.steps[0][0], typed.value);
    typed.value = token.textContent.match(/^ */)[0].slice(0, 1); // most words start with their space
    typed.onkeydown = (event) => event.key === "Enter" && !event.isComposing && submit();
    const own = [el("div", { class: "quiet" }, "Choose one, or type your own:"), el("div", { class: "row" }, typed, el("button", { onclick: submit }, "Go on"))];
    node.replaceChildren(el("div", { class: "steps" }, columns), ...(open ? own : []));
    node.className = open ? "tip open" : "tip";
    [node.hidden, node.style.left] = [false, 0];
    const [box] = [...token.getClientRects()].sort((a, b) => b.width - a.width); // its space may end the line before
    const around = root.getBoundingClientRect();
    const below = box.bottom + 4 + node.offsetHeight <= around.bottom || box.top - 4 - node.offsetHeight < around.top;
    node.style.left = `${Math.max(Math.min(box.left - around.left, around.width - node.offsetWidth - 8), 0)}px`;
    node.style.top = `${(below ? box.bottom + 4 : box.top - 4 - node.offsetHeight) - around.top}px`;
    if (!open) return;
    opened = token;
    token.classList.add("open");
    typed.focus({ preventScroll: true });
  }

  node.onkeydown = (event) => event.key === "Escape" && close();
  root.addEventListener("pointerdown", (event) => node.contains(event.target) || close());
  return { node, show, close, leave: () => opened || close() };
}
