function render({ model, el: host }) {
  const [stops, inputs] = [model.get("stops"), {}];
  const set = (name, value) => choose(model, "choices", name, value);
  const menu = (name, label) => {
    const input = el("select", { onchange: () => set(name, input.value) }, stops[name].map((value) => el("option", {}, value)));
    inputs[name] = (value) => (input.value = value);
    return field(label, input);
  };
  const slider = (name, label, unit) => {
    const shown = el("span");
    const input = el("input", { type: "range", max: stops[name].length - 1, "aria-label": label });
    input.oninput = () => set(name, stops[name][input.value]);
    inputs[name] = (value) => {
      input.value = stops[name].findLastIndex((stop) => stop <= value);
      shown.textContent = `${value.toLocaleString("en-US")} ${unit}`;
    };
    return el("label", { class: "field wide" }, el("span", {}, el("span", { class: "quiet" }, `${label}: `), shown), input);
  };
  const [result, settings] = [el("div", { class: "stack" }), el("pre")];
  host.append(
    panel(
      "planner",
      "Will it fit?",
      "Computed from the model's config.json, with no GPU",
      el("div", { class: "controls" }, menu("model_path", "Model"), menu("quantize", "Quantise at load")),
      el(
        "div",
        { class: "controls" },
        slider("tensor_parallel_size", "Cards", ""),
        slider("max_gpu_memory_gb", "Each has", "GiB"),
        slider("max_sequence_length", "Context", "tokens"),
        slider("max_num_seqs", "Batch", "at a time"),
      ),
      result,
      el("details", {}, el("summary", {}, "As lines for .env"), settings),
    ),
  );
  follow(model, ["choices"], () => {
    const choices = Object.entries(model.get("choices"));
    for (const [name, value] of choices) inputs[name]?.(value);
    settings.textContent = choices.map(([name, value]) => `${name.toUpperCase()}=${value}`).join("\n");
  });
  follow(model, ["verdict"], () => {
    const verdict = model.get("verdict");
    const words = el("div", { class: `text verdict ${verdict.fits ? "" : "bad"}`, role: "status" }, verdict.headline);
    result.replaceChildren(...(verdict.parts ? budgetBar(verdict) : []), words);
  });
}

export default { render };
