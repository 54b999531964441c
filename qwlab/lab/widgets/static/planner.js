const MENUS = {
  model_path: "Model",
  quantize: "Quantise at load",
  speculation: "Speculation",
  expert_offload: "Offload experts",
  kv_cache_dtype: "KV pages",
};

function render({ model, el: host }) {
  const [stops, inputs] = [model.get("stops"), {}];
  const set = (name, value) => choose(model, "choices", name, value);
  const setting = (name) => el("code", { class: "quiet" }, name.toUpperCase()); // the plan's advice uses these names
  const menu = (name, label) => {
    const input = el("select", { "aria-label": label, onchange: () => set(name, input.value) }, stops[name].map((value) => el("option", {}, value)));
    inputs[name] = (value) => (input.value = value);
    return el("label", { class: "field" }, el("span", { class: "quiet" }, label), input, setting(name));
  };
  const slider = (name, label, unit, unset) => {
    if (!stops[name]) return null;
    const shown = el("span");
    const input = el("input", { type: "range", max: stops[name].length - 1, "aria-label": label });
    input.oninput = () => set(name, stops[name][input.value]);
    inputs[name] = (value) => {
      input.value = stops[name].findLastIndex((stop) => (value == null ? true : stop != null && stop <= value));
      shown.textContent = value == null ? unset : `${value.toLocaleString("en-US")} ${unit}`;
    };
    return el("label", { class: "field" }, el("span", {}, el("span", { class: "quiet" }, `${label}: `), shown), input, setting(name));
  };
  const [result, settings] = [el("div", { class: "stack" }), el("pre")];
  host.append(
    panel(
      "planner",
      "Will it fit?",
      model,
      el("div", { class: "controls" }, Object.entries(MENUS).map(([name, label]) => menu(name, label))),
      el(
        "div",
        { class: "sliders" },
        slider("tensor_parallel_size", "Cards", ""),
        slider("max_gpu_memory_gb", "Each has", "GiB", "no limit"),
        slider("safety_margin_gb", "Margin", "GiB"),
        slider("max_sequence_length", "Context", "tokens", "what fits"),
        slider("max_num_seqs", "Batch", "at a time", "what fits"),
        slider("num_gpu_blocks", "Pool", "pages at most", "what fits"),
        slider("max_num_batched_tokens", "Step", "tokens", "automatic"),
        slider("max_snapshots", "Snapshots", "", "automatic"),
      ),
      result,
      el("details", {}, el("summary", {}, "As lines for .env"), settings),
    ),
  );
  follow(model, ["choices"], () => {
    const choices = Object.entries(model.get("choices"));
    for (const [name, value] of choices) inputs[name]?.(value);
    settings.textContent = choices.map(([name, value]) => `${name.toUpperCase()}=${value ?? ""}`).join("\n");
  });
  follow(model, ["verdict"], () => {
    const verdict = model.get("verdict");
    const words = el("div", { class: `text verdict ${verdict.fits ? "" : "bad"}`, role: "status" }, verdict.headline);
    result.replaceChildren(...(verdict.parts ? budgetBar(verdict) : []), words);
  });
}

export default { initialize, render };
