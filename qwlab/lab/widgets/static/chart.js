// Charts in SVG, coloured through JupyterLab's variables so that they follow its theme.

const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function ticks(low, high, most) {
  const least = (high - low) / most || 1;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= least);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

// Axes over xs = [low, high] and 0 to top, with ticks up to ceiling. `steps` draws values that hold between edges.
function chart(width, { xs, top, xLabel, yLabel, ceiling = top, height = 190 }) {
  const [left, right, up, down] = [66, width - 24, 10, height - 38];
  const x = (value) => left + ((value - xs[0]) / (xs[1] - xs[0] || 1)) * (right - left);
  const y = (value) => down - (value / (top || 1)) * (down - up);
  const text = (words, at) => shape("text", { "text-anchor": "middle", ...at }, words);
  const node = shape(
    "svg",
    { width, height, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
    ticks(0, ceiling, 5).map((tick) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      text(number(tick), { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }),
    ]),
    ticks(...xs, width / 90).map((tick) => text(number(tick), { x: x(tick), y: down + 16 })),
    text(xLabel, { x: (left + right) / 2, y: height - 4 }),
    text(yLabel, { transform: `translate(11 ${(up + down) / 2}) rotate(-90)` }),
  );
  const steps = (edges, values, style, filled = true) => {
    const tops = values.flatMap((value, index) => [`${x(edges[index])},${y(value)}`, `${x(edges[index + 1])},${y(value)}`]);
    const points = filled ? [`${x(edges[0])},${down}`, ...tops, `${x(edges.at(-1))},${down}`] : tops;
    node.append(shape("polyline", { points: points.join(" "), ...style }));
  };
  return { node, x, y, steps };
}

const swatch = (kind, colour) => el("i", { class: `swatch ${kind}`, style: colour && `background: ${colour}` });
const legend = (...entries) => el("div", { class: "legend" }, entries.filter(Boolean).map((entry) => el("span", {}, entry)));

// One device's memory as a bar: the parts, what is left of the budget, and the safety margin beyond it.
function budgetBar({ parts, budget_bytes: budget, margin_bytes: margin }) {
  const total = parts.reduce((sum, part) => sum + part[2], 0);
  const pieces = parts.map(([label, colour, bytes]) => ({ label, colour, bytes, kind: "" }));
  const fits = budget != null && total <= budget;
  if (fits) pieces.push({ label: "unused", bytes: budget - total, kind: "unused" }, { label: "safety margin", bytes: margin, kind: "margin" });
  const span = fits ? budget + margin : total;
  const bar = el(
    "div",
    { class: "bar" },
    pieces.map(({ label, colour, bytes, kind }) =>
      el("i", { class: kind, title: `${label}: ${size(bytes)}`, style: `width: ${(100 * bytes) / span}%;` + (colour ? `background: ${colour}` : "") }),
    ),
    budget != null && el("u", { style: `left: ${(100 * Math.max(budget, 0)) / span}%` }),
  );
  const entries = pieces.filter((piece) => piece.kind !== "unused" || piece.bytes > 2 ** 20).map(({ label, colour, bytes, kind }) => [swatch(kind, colour), `${label} ${size(bytes)}`]);
  return [bar, legend(...entries, budget != null && [swatch("limit"), `budget ${size(budget)}`])];
}

// As `follow`, and also when the node's width changes. Returns what undoes it.
function followWithWidth(model, traits, node, draw) {
  let width = 0;
  const redraw = () => draw(Math.max(width, 320));
  const observer = new ResizeObserver(() => {
    if (node.clientWidth && node.clientWidth !== width) {
      width = node.clientWidth;
      requestAnimationFrame(redraw);
    }
  });
  observer.observe(node);
  follow(model, traits, redraw);
  return () => observer.disconnect();
}
