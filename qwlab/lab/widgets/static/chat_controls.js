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

// A file on the kernel's machine. Replacing one that this chat did not write takes a second press.
function fileRow(model, kernel) {
  const name = el("input", { type: "text", "aria-label": "File", spellcheck: "false" });
  let warned;
  async function save() {
    const path = name.value.trim();
    if (!path) return name.focus();
    const { answer } = await kernel.call({ type: "save", path, overwrite: warned === path });
    warned = answer === "exists" ? path : undefined;
  }
  const load = () => (name.value.trim() ? kernel.call({ type: "load", path: name.value.trim() }) : name.focus());
  follow(model, ["file"], () => (name.value = model.get("file") || "chat.json"));
  const buttons = [el("button", { onclick: save, title: "With all branches, on the kernel's machine" }, "Save"), el("button", { onclick: load }, "Load")];
  return el("div", { class: "row file" }, el("span", { class: "quiet" }, "File"), name, buttons);
}
