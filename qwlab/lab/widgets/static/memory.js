function history(frame, width) {
  const { pages, running_pages: running, evictable_pages: kept } = frame.devices[0];
  const [edges, points] = [frame.points.map((point) => point[0]), frame.points.slice(1)];
  const highest = Math.max((running + kept) / pages, ...points.map((point) => point[2]));
  const near = highest > frame.watermarks[1] / 2;
  const top = near ? pages : Math.max(pages * highest, 4);
  const xs = [edges[0], Math.max(edges.at(-1), edges[0] + 2)];
  const plot = chart(width, { xs, top: top * 1.16, xLabel: "seconds of work", yLabel: "KV pages", ceiling: top });
  plot.steps(edges, points.map((point) => point[2] * pages), { class: "kept" });
  plot.steps(edges, points.map((point) => point[1] * pages), { class: "running" });
  if (near) frame.watermarks.forEach((mark, low) => plot.steps(xs, [mark * pages], { class: low ? "mark dashed" : "mark" }, false));
  points.forEach(([, , , preempted, evicted], index) => {
    const x = plot.x(edges[index]);
    if (preempted) plot.node.append(shape("path", { class: "preempt", d: `M${x},${plot.y(top * 1.02)} l-4,-8 h8 z` }));
    if (evicted) plot.node.append(shape("path", { class: "evict", d: `M${x},${plot.y(top * 1.1)} v-7` }));
  });
  const [high, low] = frame.watermarks.map((mark) => `${number(100 * mark)}%`);
  return [
    plot.node,
    legend(
      [swatch("running"), `running ${whole(running)}`],
      [swatch("kept"), `kept for reuse ${whole(kept)}`],
      near ? [swatch("mark"), `high watermark ${high}`] : `watermarks ${high} and ${low}, far above`,
      near && [swatch("mark dashed"), `low ${low}`],
      `▼ preemptions ${whole(frame.preempt)}`,
      `| states evicted ${whole(frame.evict)}`,
    ),
  ];
}

function poolMap({ map, stride, devices }) {
  const each = stride > 1 ? `the first of ${whole(stride)} pages` : "a page";
  const { slots, used_slots: used, snapshots } = devices[0];
  const state = slots ? ` State slots in use: ${used} of ${slots}, ${snapshots} of them snapshots.` : "";
  return [
    el("div", { class: "map" }, [...map].map((cell) => el("i", { class: ["unused", "kept", "running"][cell] }))),
    el("div", { class: "quiet" }, `Each square is ${each}; grey ones are free.${state}`),
  ];
}

function offloading({ host_bytes: host, expert_share: share, expert_hit_rate: hits }) {
  if (!host) return [];
  const hitRate = hits == null ? "No expert has been wanted yet." : [meter(hits), ` hit rate ${percent(hits)}`];
  return [legend(`In host memory: ${size(host)} of weights`, [meter(share), ` ${percent(share)} of the experts fit their cache`], hitRate)];
}

function render({ model, el: host }) {
  const body = el("div", { class: "stack" });
  host.append(panel("memory", "Memory", model, body));
  return followWithWidth(model, ["frame"], body, (width) => {
    const frame = JSON.parse(model.get("frame"));
    if (frame.closed) return body.replaceChildren("The engine is closed, and has given its memory back. This view goes on when it is loaded again.");
    if (!frame.devices) return;
    const queue = `Sequences: ${frame.running} running, ${frame.waiting} waiting${frame.admitting ? "" : ", admission stopped"}`;
    const devices = frame.devices.flatMap((device) => [
      el("h5", {}, `${device.device}: ${size(device.parts.reduce((sum, part) => sum + part[2], 0))} set aside`),
      ...budgetBar(device),
      ...offloading(device),
    ]);
    const heading = el("h5", {}, `Pool of ${whole(frame.devices[0].pages)} pages `, el("span", { class: "quiet" }, queue));
    body.replaceChildren(...devices, heading, ...history(frame, width), ...poolMap(frame));
  });
}

export default { initialize, render };
