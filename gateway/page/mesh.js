// Draws a status's totals, groups and routers.

import { PHASES } from "./api.js";
import { $, count, counted, duration, line, node, update } from "./dom.js";

const CACHE_SOURCES = { pool: "its pool", peer: "peers", disk: "disk" };
const RATE_SAMPLES = 6; // the transfer rate is averaged over this many status responses

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
const card = (key, ...children) => node("article", { class: "card", "data-key": key }, ...children);

let received = []; // [seconds, {group id: bytes}], the oldest first

function transferRate(group) {
  const [then, bytes] = received.find(([, bytes]) => group.id in bytes);
  return (group.kv_bytes_received - bytes[group.id]) / Math.max(received.at(-1)[0] - then, 0.5);
}

function cacheHits(g) {
  const hits = Object.entries(CACHE_SOURCES)
    .filter(([source]) => g[`${source}_hit_tokens`])
    .map(([source, name]) => `${count(g[`${source}_hit_tokens`])} tokens (${megabytes(g[`${source}_hit_bytes`])}) from ${name}`);
  return hits.length ? node("p", { class: "faint hits", "data-key": "hits" }, `Cache hits: ${hits.join(" · ")}`) : "";
}

function rankLine(g, r) {
  const stage = g.pp > 1 && `pipeline stage ${r.stage + 1} of ${g.pp}`;
  const shard = g.tp > 1 && `tensor shard ${r.position + 1} of ${g.tp}`;
  const part = [stage, shard].filter(Boolean).join(", ") || "whole model";
  return line("faint rank", `${part} on ${r.node} · pid ${r.pid} · ${r.kernels} kernels`);
}

function groupCard(g) {
  const state = node("span", { class: { ready: "good", draining: "warn" }[g.state] ?? "bad" }, g.state);
  const pulled = g.role === "decode" ? ` · ${megabytes(transferRate(g))}/s in` : "";
  const tokens = (blocks) => count(blocks * g.block_size);
  return card(
    g.id,
    line("row", node("b", {}, g.id), `${g.device} · TP ${g.tp} × PP ${g.pp}`, state),
    line("", `${g.running} running · ${g.waiting} waiting · ${counted(g.pending_tokens, "token")} to compute${pulled}`),
    node("progress", { value: g.kv_blocks_in_use / g.kv_blocks_total, "aria-label": "KV in use" }),
    line("faint", `KV: ${tokens(g.kv_blocks_in_use)} of ${tokens(g.kv_blocks_total)} tokens`, ` · weights ${g.fingerprint.weights.slice(0, 8)}`),
    cacheHits(g),
    ...g.ranks.map((r) => rankLine(g, r)),
    g.problem && line("bad", g.problem),
  );
}

function routerCard(r) {
  const whole = sum(PHASES, (phase) => r.median[phase]);
  const row = (tag, ...cells) => node("tr", {}, ...cells.map((cell) => node(tag, {}, cell)));
  const rows = PHASES.map((phase) => {
    const bar = node("progress", { value: r.median[phase] / (whole || 1), "aria-label": `Share of ${phase}` });
    return row("td", phase, duration(r.median[phase]), duration(r.p95[phase]), bar);
  });
  return card(
    r.id,
    line("row", node("b", {}, r.id), node("span", {}, `${r.running} running · ${r.queued} queued`)),
    whole ? node("table", {}, row("th", "phase", "median", "95%", ""), ...rows) : line("faint", "No request has finished yet."),
  );
}

export function drawMesh(status) {
  const { groups, routers } = status;
  const bytes = Object.fromEntries(groups.map((g) => [g.id, g.kv_bytes_received]));
  received = [...received, [performance.now() / 1000, bytes]].slice(-RATE_SAMPLES);
  const kv = (blocks) => sum(groups, (g) => g[blocks] * g.block_size);
  const totals = {
    "Requests running": count(sum(routers, (r) => r.running)),
    "With no token yet": count(sum(routers, (r) => r.queued)),
    "KV in use": `${((100 * kv("kv_blocks_in_use")) / (kv("kv_blocks_total") || 1)).toFixed(1)}%`,
    "KV transfer": `${megabytes(sum(groups, transferRate))}/s`,
    Redis: status.redis,
  };
  update($("model"), status.model);
  update($("totals"), ...Object.entries(totals).map(([name, value]) => node("div", {}, node("dt", {}, name), node("dd", {}, value))));
  for (const role of ["prefill", "decode"]) {
    const { ready, size, wanted } = status[role];
    update($(`${role}-size`), `${ready}${ready < size ? ` of ${size}` : ""} ready${wanted === ready ? "" : `; the load calls for ${wanted}`}`);
    update($(role), ...groups.filter((g) => g.role === role).map(groupCard));
  }
  update($("routers"), ...routers.toSorted((a, b) => a.id.localeCompare(b.id)).map(routerCard));
}
