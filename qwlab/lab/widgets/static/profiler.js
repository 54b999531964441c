const duration = (seconds) => (seconds >= 1 ? `${number(seconds)} s` : `${number(1000 * seconds)} ms`);
const AXES = { xLabel: "position in the prompt", yLabel: "ms per 1,000 tokens" };

const table = (names, rows) =>
  el(
    "table",
    {},
    el("tr", {}, names.map((name) => el("th", {}, name))),
    rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell)))),
  );

function liveChunks({ chunks = [], of = 1 }, width) {
  const costs = chunks.map(([, tokens, ms]) => (1000 * ms) / tokens);
  const plot = chart(width, { xs: [0, of], top: Math.max(...costs, 1) * 1.1, ...AXES });
  chunks.forEach(([end, tokens], index) => plot.steps([end - tokens, end], [costs[index]], { class: "running chunk" }));
  return [plot.node];
}

function byLength(rows) {
  const names = ["Prompt tokens", "First token", "Prefill, tokens/s", "Decode, tokens/s", "First token, reused"];
  const cells = (row) => [
    whole(row.length),
    duration(row.first_token_s),
    whole(row.prefill_tokens_per_s),
    number(row.decode_tokens_per_s),
    duration(row.reused_first_token_s),
  ];
  return [table(names, rows.map(cells))];
}

function byLayer({ edges, layers, limit }, width) {
  const stacked = layers.map((_, n) => limit.map((_, at) => layers.slice(0, n + 1).reduce((sum, layer) => sum + layer[2][at], 0)));
  const plot = chart(width, { xs: [0, edges.at(-1)], top: Math.max(...stacked.at(-1), ...limit) * 1.1, ...AXES });
  for (let n = layers.length - 1; n >= 0; n--) plot.steps(edges, stacked[n], { fill: layers[n][1] });
  plot.steps(edges, limit, { class: "limit dashed" }, false);
  const entries = layers.map(([kind, colour]) => [swatch("", colour), kind]);
  return [el("h5", {}, "By chunk and kind of layer"), plot.node, legend(...entries, [swatch("floor dashed"), "hardware's limit"])];
}

function byOp({ ops, layers, rates }) {
  const colours = Object.fromEntries(layers);
  const longest = Math.max(...ops.flatMap((op) => [op.ms, op.limit_ms]));
  const cells = (op) => [
    `${op.layer}: ${op.op}`,
    el(
      "div",
      { class: "bar thin" },
      el("i", { style: `width: ${(100 * op.ms) / longest}%; background: ${colours[op.layer]}` }),
      el("u", { style: `left: ${(100 * op.limit_ms) / longest}%` }),
    ),
    duration(op.ms / 1000),
    `${whole(op["% of time"])}%`,
    `${whole(op["% of limit"])}%`,
  ];
  const note = `The mark is the limit: the time at ${number(rates[0] / 1e9)} GB/s or ${number(rates[1] / 1e9)} GFLOP/s, whichever is longer.`;
  return [el("h5", {}, "By op"), table(["Op", "", "Time", "Share", "Of limit"], ops.map(cells)), el("div", { class: "quiet" }, note)];
}

function render({ model, el: host }) {
  const offered = model.get("offered");
  const boxes = offered.map(([, fits]) => el("input", { type: "checkbox", disabled: !fits, onchange: tick }));
  const labels = offered.map(([length, fits], index) =>
    el("label", { class: fits ? "tick" : "tick off", title: !fits && "Longer than this engine's longest sequence" }, boxes[index], whole(length)),
  );
  const run = el("button", { class: "main", onclick: () => model.send({ type: "run" }) }, "Run");
  const stop = el("button", { onclick: () => model.send({ type: "stop" }) }, "Stop");
  const [bar, status, body] = [el("progress"), el("span", { role: "status" }), el("div", { class: "stack" })];
  const choices = el("div", { class: "controls" }, el("span", { class: "quiet" }, "Prompt tokens"), labels);
  const line = el("div", { class: "row" }, run, stop, el("div", { class: "status quiet" }, bar, status));
  host.append(panel("profiler", "Long-context profiler", model.get("source"), choices, line, body));

  function tick() {
    model.set("lengths", offered.filter((_, index) => boxes[index].checked).map(([length]) => length));
    model.save_changes();
  }

  return followWithWidth(model, ["lengths", "progress", "result"], body, (width) => {
    const [lengths, progress, result] = ["lengths", "progress", "result"].map((name) => model.get(name));
    offered.forEach(([length], index) => (boxes[index].checked = lengths.includes(length)));
    [run.disabled, stop.disabled, bar.hidden] = [!!progress.busy || !lengths.length, !progress.busy, !progress.busy];
    bar.value = progress.done / progress.of || 0;
    status.textContent = progress.status ?? "Tick the lengths to time, and press Run.";
    status.className = progress.failed ? "error" : "";
    if (progress.busy) return body.replaceChildren(...liveChunks(progress, width));
    const details = result.ops ? [...byLayer(result, width), ...byOp(result)] : [];
    body.replaceChildren(...(result.lengths?.length ? byLength(result.lengths) : []), ...details);
  });
}

export default { render };
