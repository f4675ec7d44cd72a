// Draws /status once a second. Data from the mesh is always added as text, never as markup.

const PHASES = ["queue", "prefill", "transfer", "decode"];
const CACHE_SOURCES = { pool: "its pool", peer: "peers", disk: "disk" };
const RATE_SAMPLES = 6; // the transfer rate is averaged over this many status responses

const $ = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const count = (n) => n.toLocaleString("en");
const time = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(2)} s`);
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;

function node(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const line = (className, ...children) => node("p", { className }, ...children);

async function call(route, options) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { headers, ...options });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

// The mesh

let received = []; // [seconds, {group id: bytes}], the oldest first

function transferRate(group) {
  const [then, bytes] = received.find(([, bytes]) => group.id in bytes);
  return (group.kv_bytes_received - bytes[group.id]) / Math.max(received.at(-1)[0] - then, 0.5);
}

function cacheHits(g) {
  const hits = Object.entries(CACHE_SOURCES)
    .filter(([source]) => g[`${source}_hit_tokens`])
    .map(([source, name]) => `${count(g[`${source}_hit_tokens`])} tokens (${megabytes(g[`${source}_hit_bytes`])}) from ${name}`);
  return hits.length ? line("faint hits", `Cache hits: ${hits.join(" · ")}`) : "";
}

function groupCard(g) {
  const state = node("span", { className: g.state === "ready" ? "good" : "bad" }, g.state);
  const pulled = g.role === "decode" ? ` · ${megabytes(transferRate(g))}/s in` : "";
  const tokens = (blocks) => count(blocks * g.block_size);
  return node(
    "article",
    { className: "card" },
    line("row", node("b", {}, g.id), `${g.device} · TP ${g.tp} × PP ${g.pp}`, state),
    line("", `${g.running} running · ${g.waiting} waiting · ${count(g.pending_tokens)} tokens to compute${pulled}`),
    node("progress", { value: g.kv_blocks_in_use / g.kv_blocks_total, ariaLabel: "KV in use" }),
    line("faint", `KV: ${tokens(g.kv_blocks_in_use)} of ${tokens(g.kv_blocks_total)} tokens · weights ${g.fingerprint.weights.slice(0, 8)}`),
    cacheHits(g),
    ...g.ranks.map((r) => line("faint rank", `rank ${r.stage}.${r.position} on ${r.node} · pid ${r.pid} · ${r.kernels}`)),
    g.problem && line("bad", g.problem),
  );
}

function routerCard(r) {
  const whole = sum(PHASES, (phase) => r.median[phase]);
  const row = (tag, ...cells) => node("tr", {}, ...cells.map((cell) => node(tag, {}, cell)));
  const rows = PHASES.map((phase) => {
    const bar = node("progress", { value: r.median[phase] / (whole || 1), ariaLabel: `Share of ${phase}` });
    return row("td", phase, time(r.median[phase]), time(r.p95[phase]), bar);
  });
  return node(
    "article",
    { className: "card" },
    line("row", node("b", {}, r.id), node("span", {}, `${r.running} running · ${r.queued} queued`)),
    whole ? node("table", {}, row("th", "phase", "median", "95%", ""), ...rows) : line("faint", "No request has finished yet."),
  );
}

function draw(status) {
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
  $("model").textContent = status.model;
  $("totals").replaceChildren(
    ...Object.entries(totals).map(([name, value]) => node("div", {}, node("dt", {}, name), node("dd", {}, value))),
  );
  for (const role of ["prefill", "decode"]) {
    const { ready, wanted } = status[role];
    $(`${role}-size`).textContent = `${ready} ready${wanted === ready ? "" : `; the load calls for ${wanted}`}`;
    $(role).replaceChildren(...groups.filter((g) => g.role === role).map(groupCard));
  }
  $("routers").replaceChildren(...routers.map(routerCard));
}

function showState(text, good) {
  Object.assign($("state"), { textContent: text, className: good ? "good" : "bad" });
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    const status = await (await call("status", { signal: AbortSignal.timeout(10000) })).json();
    draw(status);
    showState(status.ready ? "ready" : "no decode group is ready", status.ready);
    Object.assign(main, { hidden: false, className: "" });
    $("unlock").hidden = true;
  } catch (error) {
    if (error.status === 401) {
      showState(sessionStorage.getItem("key") ? "that key is wrong" : "locked");
      [main.hidden, $("unlock").hidden] = [true, false];
      return; // polling restarts when a key is entered
    }
    showState(error.status ? error.message : "the gateway does not answer");
    main.className = "stale";
  }
  setTimeout(refresh, 1000);
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  $("unlock").hidden = true;
  refresh();
};

// The prompt

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

async function sendPrompt(signal) {
  const text = $("prompt").value;
  const [route, prompt] = $("chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content: text }] }]
    : ["v1/completions", { prompt: text }];
  const options = { max_tokens: $("max-tokens").valueAsNumber, stream: true, stream_options: { include_usage: true } };
  const response = await call(route, { method: "POST", body: JSON.stringify({ ...prompt, ...options }), signal });
  for await (const { choices, usage, timings, error } of chunksOf(response)) {
    if (error) throw new Error(error.message);
    for (const { text, delta } of choices) $("answer").append(text ?? (delta.reasoning_content ?? "") + (delta.content ?? ""));
    if (usage) {
      const phases = timings ? PHASES.map((phase) => `${phase} ${time(timings[`${phase}_ms`] / 1000)}`) : [];
      return [`${usage.prompt_tokens} + ${usage.completion_tokens} tokens`, ...phases].join(" · ");
    }
  }
  throw new Error("The answer broke off.");
}

let inFlight = null;

$("try").onsubmit = async (event) => {
  event.preventDefault();
  if (inFlight) return inFlight.abort();
  inFlight = new AbortController();
  [$("send").textContent, $("answer").textContent, $("outcome").textContent] = ["Stop", "", ""];
  try {
    Object.assign($("outcome"), { textContent: await sendPrompt(inFlight.signal), className: "faint" });
  } catch (error) {
    Object.assign($("outcome"), { textContent: inFlight.signal.aborted ? "Stopped." : error.message, className: "bad" });
  }
  [inFlight, $("send").textContent] = [null, "Send"];
};

refresh();
