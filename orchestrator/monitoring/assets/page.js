"use strict";

const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const KEY_ITEM = "kimi-launch-key";
const TONES = { serving: "good", starting: "wary", draining: "wary", restarting: "wary", stopping: "wary" };

const count = (value) => Math.round(value).toLocaleString("en");
const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const percent = (value) => `${short(100 * value)}%`;
const seconds = (value) => (value < 1 ? `${short(1000 * value)} ms` : `${short(value)} s`);
const ratio = (part, whole) => (whole ? percent(part / whole) : "–");

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(total) {
  const minutes = Math.floor(total / 60);
  if (minutes < 2) return `${Math.floor(total)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// `series` maps a key of the history's points to its label. `least` is the lowest top of the axis.
const PLOTS = [
  { title: "Throughput, tokens/s", format: short, least: 2,
    series: { generated_per_s: "generated", prompt_per_s: "prompt" } },
  { title: "Time to first token", format: seconds, least: 0.002, series: { first_token_s: "mean" } },
  { title: "Time between tokens", format: seconds, least: 0.002, series: { per_token_s: "mean" } },
  { title: "Sequences", format: short, least: 2, series: { running: "running", waiting: "waiting" } },
  { title: "Cache hits, tokens/s", format: short, least: 2,
    series: { device_hits_per_s: "device", host_hits_per_s: "host" } },
  { title: "Cache use", format: percent, least: 0.01, series: { device_use: "device", host_use: "host" } },
];
const COLOURS = ["first", "second"];
const FRAME = { left: 46, right: 378, top: 8, bottom: 108 };

const byId = (id) => document.getElementById(id);

// A string among `children` becomes a text node: nothing from the server is ever parsed as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function figures({ totals, speculation, replicas, cache, restarts, non_finite_failures, ...fleet }) {
  const handovers = ["handed-over", "Handed over", count(fleet.handed_over_requests),
    `${count(fleet.failed_handovers)} failed, ${short(fleet.transferred_tokens)} tokens moved`];
  const { stop, length, abort } = totals.finished;
  const failed = Object.entries(totals.failed_requests);
  const preemptions = replicas.reduce((sum, replica) => sum + replica.preemptions, 0);
  const { accepted_tokens: accepted, drafted_tokens: drafted } = speculation;
  return [
    ["answered", "Answered", count(stop + length), `${count(abort)} cancelled`],
    ["failed", "Failed requests", count(failed.reduce((sum, [, number]) => sum + number, 0)),
      failed.map(([status, number]) => `${count(number)} with ${status}`).join(", ") || "since the start"],
    ["generated", "Generated tokens", count(totals.generated_tokens), `${count(totals.prompt_tokens)} in prompts`],
    ["cached", "Prompts from cache", ratio(totals.cached_tokens, totals.prompt_tokens),
      `${short(cache.device.hit_tokens)} device, ${short(cache.host.hit_tokens)} host`],
    ["drafts", "Draft acceptance", ratio(accepted, drafted), `${short(accepted)} of ${short(drafted)} tokens`],
    ["preemptions", "Preemptions", count(preemptions), "since the start"],
    ["restarts", "Restarts", count(restarts), `${count(non_finite_failures)} non-finite failures`],
    ["resumed", "Resumed", count(fleet.resumed_requests), `${count(fleet.paused_requests)} paused now`],
    ...(fleet.instances.some((instance) => instance.role === "prefill") ? [handovers] : []),
  ].map(([id, title, value, note]) =>
    html("div", { class: "card" }, html("h2", {}, title), html("strong", { id }, value),
      html("span", { class: "quiet" }, note)));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

// The stretches of `history` that have a value for `key`.
function runs(history, key) {
  const found = [[]];
  for (const point of history) {
    if (point[key] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

function plot({ title, format, least, series }, history) {
  const { left, right, top, bottom } = FRAME;
  const keys = Object.keys(series);
  const end = history.at(-1)?.uptime_s ?? 0;
  const span = Math.max(60, 60 * Math.ceil((end - (history[0]?.uptime_s ?? 0)) / 60));
  const most = roundUp(Math.max(least, ...history.flatMap((point) => keys.map((key) => point[key] ?? 0))));
  const x = (point) => (right - ((right - left) * (end - point.uptime_s)) / span).toFixed(1);
  const y = (value) => (bottom - ((bottom - top) * value) / most).toFixed(1);

  const drawing = svg("svg", { viewBox: "0 0 380 124", role: "img", "aria-label": title },
    svg("text", { x: left, y: bottom + 14 }, `${span / 60} min ago`),
    svg("text", { x: right, y: bottom + 14, "text-anchor": "end" }, "now"));
  for (const level of [0, most / 2, most]) {
    drawing.append(svg("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 6, y: y(level), dy: 3, "text-anchor": "end" }, format(level)));
  }
  const legend = html("div", { class: "legend" });
  keys.forEach((key, index) => {
    const latest = history.at(-1)?.[key] ?? null;
    legend.append(html("span", { class: COLOURS[index] }, `${series[key]} `,
      html("b", { id: key }, latest === null ? "–" : format(latest))));
    const curves = svg("g", { class: COLOURS[index], "data-series": key });
    for (const run of runs(history, key)) {
      // "h0" gives a lone point a length, and so a round cap to see.
      const path = `M${run.map((point) => `${x(point)},${y(point[key])}`).join("L")}h0`;
      curves.append(svg("path", { class: "area", d: `${path}V${bottom}H${x(run[0])}Z` }),
        svg("path", { class: "curve", d: path }));
    }
    drawing.append(curves);
  });
  return html("div", { class: "card" }, html("h2", {}, title), legend, drawing);
}

function memoryBar(rank, scale) {
  const real = html("div", { class: "real" });
  const predicted = html("div", { class: "predicted" });
  real.style.width = `${(100 * rank.memory_bytes) / scale}%`;
  predicted.style.left = `${(100 * rank.predicted_memory_bytes) / scale}%`;
  return html("div", { class: "bar", title: "The bar is real memory, the mark the prediction" }, real, predicted);
}

function instanceTable({ instances, replicas }) {
  const headings = ["instance", "role", "layout", "state", "running", "waiting", "served", "restarts", ""];
  const row = ({ instance, role, layout, state, served, restarts, trouble }) => {
    const own = replicas.filter((replica) => replica.instance === instance);
    const load = ["running", "waiting"].map((key) => own.reduce((sum, replica) => sum + replica[key], 0));
    return html("tr", { "data-instance": instance }, ...[
      instance, role, layout, html("span", { class: "pill", "data-tone": TONES[state] ?? "bad" }, state),
      ...[...load, served, restarts].map(count), trouble ?? "",
    ].map((cell) => html("td", {}, cell)));
  };
  return html("div", { class: "card" }, html("h2", {}, "Instances"),
    html("table", {}, html("tr", {}, ...headings.map((heading) => html("th", {}, heading))), ...instances.map(row)));
}

function nodes(ranks) {
  const scale = 1.08 * Math.max(1, ...ranks.flatMap((rank) => [rank.memory_bytes, rank.predicted_memory_bytes]));
  const groups = ["instance", "stage"].filter((key) => ranks.some((rank) => rank[key]));
  const names = ["rank", ...groups, "role", "phase"];
  const headings = [...names, "steps", "weights", "memory", "predicted", ""];
  const row = (rank) =>
    html("tr", { "data-rank": rank.rank }, ...[
      ...names.map((name) => rank[name]), count(rank.steps), bytes(rank.weights_bytes), bytes(rank.memory_bytes),
      bytes(rank.predicted_memory_bytes), memoryBar(rank, scale),
    ].map((cell) => html("td", {}, cell)));
  return [...new Set(ranks.map((rank) => rank.node))].map((node) =>
    html("div", { class: "card" }, html("h2", {}, node === null ? "Not placed yet" : `Node ${node}`),
      html("table", {}, html("tr", {}, ...headings.map((heading) => html("th", {}, heading))),
        ...ranks.filter((rank) => rank.node === node).map(row))));
}

const fallback = ({ operator, failed, replacement, reason, cost }) =>
  html("li", {}, html("b", {}, operator), ` falls back from ${failed} to ${replacement}: ${reason}. ${cost}`);

function showState(state, trouble) {
  const pill = byId("state");
  pill.textContent = state ?? "";
  pill.hidden = !state;
  pill.dataset.tone = (state === "serving" && trouble ? null : TONES[state]) ?? "bad";
  // An alert is read aloud whenever it is written.
  if (byId("trouble").textContent !== (trouble ?? "")) byId("trouble").textContent = trouble ?? "";
  byId("trouble").hidden = !trouble;
}

function show(overview) {
  const { model, state, layout, ranks, uptime_s, dashboard_url, history } = overview;
  byId("sign-in").hidden = true;
  byId("deployment").hidden = false;
  document.title = `${model}: ${state}`;
  byId("model").textContent = model;
  byId("summary").textContent = `${layout} · up ${duration(uptime_s)}`;
  showState(state, overview.trouble);
  const linked = /^https?:\/\//.test(dashboard_url ?? "");
  byId("dashboard").hidden = !linked;
  if (linked) byId("dashboard").href = dashboard_url;
  byId("fallbacks").hidden = !overview.kernel_fallbacks.length;
  byId("fallbacks").replaceChildren(...overview.kernel_fallbacks.map(fallback));
  byId("figures").replaceChildren(...figures(overview));
  byId("instances").hidden = overview.instances.length < 2;
  byId("instances").replaceChildren(instanceTable(overview));
  byId("plots").replaceChildren(...PLOTS.map((each) => plot(each, history)));
  byId("nodes").replaceChildren(...nodes(ranks));
}

function askForKey(refused) {
  sessionStorage.removeItem(KEY_ITEM);
  showState(null, null);
  byId("deployment").hidden = true;
  byId("sign-in").hidden = false;
  byId("refusal").textContent = refused ? "The server refused that key." : "It is kept until this tab closes.";
  byId("key").focus();
}

let timer;

async function poll() {
  const key = sessionStorage.getItem(KEY_ITEM);
  try {
    const response = await fetch("overview", {
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.status === 401) return askForKey(key !== null);
    const body = await response.json();
    if (response.ok) show(body);
    else showState("unavailable", body.error.message);
  } catch (error) {
    showState("unreachable", `The server does not answer (${error.message}). Any figures below are old.`);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey(true); // no header could carry it
  sessionStorage.setItem(KEY_ITEM, key);
  poll();
});
poll();
