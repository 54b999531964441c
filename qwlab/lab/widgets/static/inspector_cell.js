// What the Inspector shows of one cell, and of what has been switched off.

const card = (title, broad, ...children) => el("div", { class: broad ? "card broad" : "card" }, el("h6", {}, title), children);
const row = (tag, attributes, label, share) => el(tag, { class: "choice", ...attributes }, el("span", {}, label), meter(share), el("span", {}, percent(share)));

// Scrolls a box, but not the page, until a part of it shows with this many pixels around it.
function reveal(box, part, above, left, below = 0) {
  if (!part) return;
  const [outer, inner] = [box.getBoundingClientRect(), part.getBoundingClientRect()];
  box.scrollTop += Math.min(inner.top - outer.top - above - 2, 0) + Math.max(inner.bottom - outer.top - box.clientHeight + below + 2, 0);
  box.scrollLeft += Math.min(inner.left - outer.left - left, 0) + Math.max(inner.right - outer.left - box.clientWidth, 0);
}

function overPicture({ src, start, columns, mass }, head, act) {
  const shares = mass[head] ?? mass[0].map((_, token) => mass.reduce((sum, each) => sum + each[token], 0) / mass.length);
  const most = Math.max(...shares) || 1;
  const tile = (share, token) => el("i", { style: `opacity: ${(0.8 * share) / most}`, title: `${percent(share)} at ${whole(start + token)}`, onclick: () => act("select", start + token) });
  const tiles = el("div", { style: `grid-template-columns: repeat(${columns}, 1fr)` }, shares.map(tile));
  const total = el("div", { class: "quiet" }, `${percent(shares.reduce((sum, share) => sum + share))} on this picture`);
  return el("div", {}, el("div", { class: "overlaid" }, el("img", { src, alt: "A picture in the prompt" }), tiles), total);
}

function attentionCard({ width, texts, mass, pictures }, switches, view, act) {
  const body = el("div", { class: "stack" });
  const options = [el("option", { value: "" }, "Mean of heads"), mass.map((_, value) => el("option", { value }, `Head ${value}`))];
  const menu = el("select", { "aria-label": "Head", onchange: draw }, options);
  menu.value = view.head ?? "";

  function draw() {
    view.head = menu.value;
    const shares = mass[menu.value] ?? texts.map((_, bin) => mass.reduce((sum, head) => sum + head[bin], 0) / mass.length);
    // Many heads rest on the first token, which would leave all the others pale.
    const most = Math.max(...shares.slice(shares.length > 1 ? 1 : 0)) || 1;
    const shade = (bin) => Math.min(shares[bin] / most, 1);
    const about = (bin) => ({ title: `${percent(shares[bin])} at ${whole(bin * width)}`, onclick: () => act("select", bin * width) });
    const best = [...shares.keys()].sort((a, b) => shares[b] - shares[a]);
    if (width === 1) {
      const prose = el("div", { class: "text prose" }, texts.map((text, bin) => el("span", { style: `--mass: ${shade(bin) ** 0.7}`, ...about(bin) }, text.replaceAll("\n", "↵\n"))));
      const top = best.slice(0, 3).map((bin) => `“${visible(texts[bin])}” at ${whole(bin)}, ${percent(shares[bin])}`);
      body.replaceChildren(prose, el("div", { class: "quiet" }, `Most: ${top.join("; ")}`));
      requestAnimationFrame(() => (prose.scrollTop = prose.scrollHeight));
    } else {
      const strip = el("div", { class: "strip" }, shares.map((_, bin) => el("i", { style: `height: ${100 * shade(bin)}%`, ...about(bin) })));
      const top = best.slice(0, 5).map((bin) => row("button", about(bin), `${whole(bin * width)}: ${visible(texts[bin])}`, shares[bin]));
      body.replaceChildren(strip, el("div", { class: "quiet" }, `The text so far, in stretches of ${whole(width)} tokens. Those with most:`), el("div", {}, top));
    }
    body.prepend(...pictures.map((picture) => overPicture(picture, menu.value, act)));
  }

  draw();
  const heads = el("div", { class: "chips" }, el("span", { class: "quiet" }, "Switch a head off:"), mass.map((_, head) => el("button", switches("head", head, ""), head)));
  return card("Where attention looked", true, el("div", {}, menu), body, heads);
}

function cellCards(cell, off, view, act) {
  const switches = (kind, index, base) => {
    const isOff = off.some((each) => `${each}` === `${[kind, cell.layer, index]}`);
    const label = `Switch ${kind} ${index} ${isOff ? "on" : "off"}`;
    return { class: isOff ? `${base} off` : base, title: label, "aria-label": label, onclick: () => act("toggle", kind, cell.layer, index) };
  };
  const experts = cell.experts?.map(([expert, share]) => row("button", switches("expert", expert, "choice"), `expert ${expert}`, share));
  const heads = cell.forgotten?.map((share, head) =>
    el("button", { ...switches("head", head, ""), style: `--mass: ${share ** 0.5}` }, el("span", { class: "quiet" }, head), percent(share)),
  );
  const hint = el("div", { class: "quiet" }, "Click one to switch it off.");
  return [
    card("The lens: if the model ended here", false, el("div", {}, cell.lens.map(([text, share]) => row("div", {}, visible(text), share)))),
    experts && card("Experts picked", false, el("div", {}, experts), hint),
    heads && card("Share of the delta net's state forgotten, by head", true, el("div", { class: "heads" }, heads), hint.cloneNode(true)),
    cell.attention && attentionCard(cell.attention, switches, view, act),
  ].filter(Boolean);
}

function comparisonCards({ off, before, plain, edited }, act) {
  const [a, b] = [[...(plain ?? "")], [...(edited ?? "")]];
  let same = 0;
  while (same < a.length && a[same] === b[same]) same++;
  const said = (name, letters) =>
    el("div", { class: `text said ${name}` }, el("span", { class: "quiet" }, before.trimStart()), edited == null ? " …" : [letters.slice(0, same).join(""), el("mark", {}, letters.slice(same).join(""))]);
  const chips = off.map(([kind, layer, index]) => el("button", { title: "Switch it on again", onclick: () => act("toggle", kind, layer, index) }, `${kind} ${index} of layer ${layer} ×`));
  return [
    el("div", { class: "chips" }, el("h5", {}, "Switched off at every position:"), chips, link("Switch all on", () => act("reset"))),
    el(
      "div",
      { class: "cards" },
      card("Unedited", false, said("plain", a)),
      card(edited != null && plain === edited ? "Edited: the same" : "Edited", false, said("edited", b)),
    ),
    el("div", { class: "quiet" }, "The likeliest tokens after the chosen one. The grid above stays unedited."),
  ];
}
