const duration = (seconds) => (seconds >= 1 ? `${number(seconds)} s` : `${number(1000 * seconds)} ms`);
const AXES = { xLabel: "position in the prompt", yLabel: "ms per 1,000 tokens" };

const tableRow = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
const table = (names, rows) =>
  el("div", { class: "table" }, el("table", {}, tableRow("th", names), rows.map((row) => tableRow("td", row))));

function liveChunks({ chunks = [], of = 1 }, width) {
  const costs = chunks.map(([, tokens, ms]) => (1000 * ms) / tokens);
  const plot = chart(width, { xs: [0, of], top: Math.max(...costs, 1) * 1.1, ...AXES });
  chunks.forEach(([end, tokens], index) => plot.steps([end - tokens, end], [costs[index]], { class: "running chunk" }));
  return [plot.node];
}

// With two runs, each row has A's figure and B's. A run that lacks the row has a blank.
const pair = (runs, name) => runs.map((_, index) => (runs.length > 1 ? `${name}, ${"AB"[index]}` : name));
const ratio = (a, b) => (a && b ? `${(b / a).toFixed(2)}×` : "");

function byLength(runs) {
  const columns = [
    ["First token", "first_token_s", duration],
    ["Prefill, tokens/s", "prefill_tokens_per_s", whole],
    ["Decode, tokens/s", "decode_tokens_per_s", number],
    ["First token, reused", "reused_first_token_s", duration],
  ];
  const lengths = [...new Set(runs.flatMap((run) => run.lengths.map((row) => row.length)))].sort((a, b) => a - b);
  const cells = (length) => {
    const rows = runs.map((run) => run.lengths.find((row) => row.length === length));
    return [whole(length), ...columns.flatMap(([, key, format]) => rows.map((row) => (row ? format(row[key]) : "")))];
  };
  return table(["Prompt tokens", ...columns.flatMap(([name]) => pair(runs, name))], lengths.map(cells));
}

function byLayer(runs, width) {
  const stack = ({ layers, limit }) => layers.map((_, n) => limit.map((_, at) => layers.slice(0, n + 1).reduce((sum, layer) => sum + layer[2][at], 0)));
  const tops = runs.map((run) => 1.1 * Math.max(...stack(run).at(-1), ...run.limit));
  const alike = Math.max(...tops) < 5 * Math.min(...tops); // or one scale would flatten one of them
  const each = width >= 640 ? Math.floor(width / runs.length) : width;
  const plots = runs.map((run, index) => {
    const [stacked, plot] = [stack(run), chart(each, { xs: [0, run.edges.at(-1)], top: alike ? Math.max(...tops) : tops[index], ...AXES })];
    for (let n = run.layers.length - 1; n >= 0; n--) plot.steps(run.edges, stacked[n], { fill: run.layers[n][1] });
    plot.steps(run.edges, run.limit, { class: "limit dashed" }, false);
    return el("div", {}, runs.length > 1 && el("div", { class: "quiet" }, "AB"[index], !alike && ", on a scale of its own"), plot.node);
  });
  const entries = [...new Map(runs.flatMap((run) => run.layers))].map(([kind, colour]) => [swatch("", colour), kind]);
  return [el("h5", {}, "By chunk and kind of layer"), el("div", { class: "pair" }, plots), legend(...entries, [swatch("floor dashed"), "hardware's limit"])];
}

function byOp(runs) {
  const colours = Object.fromEntries(runs.flatMap((run) => run.layers));
  const longest = Math.max(...runs.flatMap((run) => run.ops.flatMap((op) => [op.ms, op.limit_ms])));
  const name = (op) => (op.layer === op.op ? op.op : `${op.layer}: ${op.op}`);
  const bar = (op) =>
    el(
      "div",
      { class: "bar thin" },
      op && el("i", { style: `width: ${(100 * op.ms) / longest}%; background: ${colours[op.layer]}` }),
      op && el("u", { style: `left: ${(100 * op.limit_ms) / longest}%` }),
    );
  const lengths = [...new Set(runs.map((run) => whole(run.edges.at(-1))))];
  const comparable = runs.length > 1 && lengths.length === 1;
  const cells = (label) => {
    const ops = runs.map((run) => run.ops.find((op) => name(op) === label));
    const each = (format) => ops.map((op) => (op ? format(op) : ""));
    const middle = comparable ? [ratio(ops[0]?.ms, ops[1]?.ms)] : each((op) => `${whole(op["% of time"])}%`);
    return [label, ops.map(bar), ...each((op) => duration(op.ms / 1000)), ...middle, ...each((op) => `${whole(op["% of limit"])}%`)];
  };
  const names = ["Op", "", ...pair(runs, "Time"), ...(comparable ? ["B ÷ A"] : pair(runs, "Share")), ...pair(runs, "Of limit")];
  const rates = runs.map(({ rates }) => `${number(rates[0] / 1e9)} GB/s or ${number(rates[1] / 1e9)} GFLOP/s`).join(" for A, and ");
  return [
    el("h5", {}, `By op, over ${lengths.join(" and ")} tokens`),
    table(names, [...new Set(runs.flatMap((run) => run.ops.map(name)))].map(cells)),
    el("div", { class: "quiet" }, `The mark is the limit: the longer of the times at ${rates}${runs.length > 1 ? " for B" : ""}.`),
  ];
}

function promptChooser(model, kernel) {
  let typed = false; // since the kernel last took a prompt
  const use = async (given) => !(typed = !(await kernel.call({ type: "use", ...given })).ok);
  const submit = () => use({ text: { text: text.value }, file: { file: file.value.trim() } }[kind.value]);
  const text = textBox({ "aria-label": "Text", placeholder: "Paste a text" }, submit);
  const file = el("input", { type: "text", "aria-label": "File", placeholder: "A path on the kernel's machine", onkeydown: (event) => event.key === "Enter" && submit() });
  const [button, chosen] = [el("button", { onclick: submit }, "Use"), el("span", { class: "quiet" })];
  const kinds = Object.entries({ random: "Random tokens", text: "Your text", file: "A file" });
  const kind = el("select", { "aria-label": "Prompts" }, kinds.map(([value, label]) => el("option", { value }, label)));
  const arrange = () => ([text.hidden, file.hidden, button.hidden] = [kind.value !== "text", kind.value !== "file", kind.value === "random"]);
  kind.onchange = () => (arrange(), kind.value === "random" && submit());
  text.oninput = file.oninput = () => (typed = true);
  follow(model, ["prompt"], () => {
    const prompt = model.get("prompt");
    kind.value = prompt.kind;
    chosen.textContent = prompt.tokens ? `Using ${prompt.name}: ${whole(prompt.tokens)} tokens` : "";
    arrange();
  });
  const settle = async () => (typed || kind.value !== model.get("prompt").kind ? submit() : true);
  return { node: el("div", { class: "controls" }, kind, text, file, button, chosen), settle };
}

function runChooser(model, kernel, redraw) {
  const menus = ["Run A", "Run B"].map((label) => el("select", { "aria-label": label, onchange: redraw }));
  async function download() {
    const { ok, answer } = await kernel.call({ type: "trace", run: Number(menus[0].value) });
    if (!ok) return;
    const href = URL.createObjectURL(new Blob([answer], { type: "application/json" }));
    el("a", { href, download: `run-${Number(menus[0].value) + 1}.trace.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  const exporter = el("button", { onclick: download, title: "A timeline of run A, for Perfetto" }, "Export trace");
  const node = el("div", { class: "controls runs" }, field("A", menus[0]), field("beside B", menus[1]), exporter);
  let runs = [];
  function update() {
    runs = JSON.parse(model.get("runs"));
    const options = () => runs.map((run, value) => el("option", { value, title: run.source }, `${value + 1}. ${run.name}`));
    menus[0].replaceChildren(...options());
    menus[1].replaceChildren(el("option", { value: "" }, "nothing"), ...options());
    [menus[0].value, menus[1].value] = [runs.length - 1, runs.length > 1 ? runs.length - 2 : ""];
    [node.hidden, menus[1].parentNode.hidden] = [!runs.length, runs.length < 2];
  }
  follow(model, ["runs"], update);
  return { node, chosen: () => menus.map((menu) => runs[menu.value]).filter(Boolean) };
}

function render({ model, el: host }) {
  const kernel = connect(model);
  const prompt = promptChooser(model, kernel);
  const run = el("button", { class: "main", onclick: async () => (await prompt.settle()) && kernel.call({ type: "run" }) }, "Run");
  const stop = el("button", { onclick: () => kernel.call({ type: "stop" }) }, "Stop");
  const [bar, status, body] = [el("progress"), el("span", { role: "status" }), el("div", { class: "stack" })];
  const [choices, runs] = [el("div", { class: "controls" }), runChooser(model, kernel, () => draw())];
  const line = el("div", { class: "row" }, run, stop, el("div", { class: "status quiet" }, bar, status));
  host.append(panel("profiler", "Long-context profiler", model, prompt.node, choices, line, kernel.node, runs.node, body));

  function tick(length, on) {
    model.set("lengths", [...model.get("lengths").filter((other) => other !== length), ...(on ? [length] : [])]);
    model.save_changes();
  }

  let boxes = new Map();
  follow(model, ["offered"], () => {
    boxes = new Map();
    const labels = model.get("offered").map(([length, obstacle]) => {
      boxes.set(length, el("input", { type: "checkbox", disabled: !!obstacle, onchange: (event) => tick(length, event.target.checked) }));
      return el("label", { class: obstacle ? "tick off" : "tick", title: obstacle || false }, boxes.get(length), whole(length));
    });
    choices.replaceChildren(el("span", { class: "quiet" }, "Prompt tokens"), ...labels);
  });

  function draw(width = Math.max(body.clientWidth, 320)) {
    const [lengths, progress, chosen] = [model.get("lengths"), model.get("progress"), runs.chosen()];
    for (const [length, box] of boxes) box.checked = lengths.includes(length);
    [run.disabled, stop.disabled, bar.hidden] = [!!progress.busy || !lengths.length, !progress.busy, !progress.busy];
    bar.value = progress.done / progress.of || 0;
    status.textContent = progress.status ?? "Tick the lengths to time, and press Run.";
    status.className = progress.failed ? "error" : "";
    if (progress.busy) return body.replaceChildren(...liveChunks(progress, width));
    if (!chosen.length) return body.replaceChildren();
    const sources = chosen.map((each, index) => el("div", { class: "quiet" }, `${"AB"[index]}: ${each.source}`));
    const details = chosen.every((each) => each.ops) ? [...byLayer(chosen, width), ...byOp(chosen)] : [];
    body.replaceChildren(...(chosen.some((each) => each.source !== model.get("source")) ? sources : []), byLength(chosen), ...details);
  }

  return followWithWidth(model, ["offered", "lengths", "progress", "runs"], body, draw);
}

export default { initialize, render };
