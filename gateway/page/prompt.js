// The box in which to try a prompt.

import { PHASES, PlainError, call, errorFrom } from "./api.js";
import { $, counted, duration } from "./dom.js";

const BROKE_OFF = "The answer broke off, because the connection to the gateway closed.";
const SLACK = 40; // pixels by which the reader may be from the answer's end, and still follow it

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

// Keeps the answer's end on the screen during a change, unless the reader has scrolled away from it.
function following(change) {
  const [answer, end] = [$("answer"), $("outcome").getBoundingClientRect()];
  const atEnd = answer.scrollHeight - answer.scrollTop - answer.clientHeight < SLACK;
  change();
  if (atEnd) answer.scrollTop = answer.scrollHeight;
  if (end.top > 0 && end.bottom < innerHeight + SLACK) $("outcome").scrollIntoView({ block: "nearest" });
}

function summary(usage, timings, isCut) {
  const shown = PHASES.filter((phase) => timings && (phase !== "failover" || timings.failover_ms));
  const parts = [
    `${counted(usage.prompt_tokens, "token")} of prompt`,
    `${counted(usage.completion_tokens, "token")} of answer`,
    ...shown.map((phase) => `${phase} ${duration(timings[`${phase}_ms`] / 1000)}`.replaceAll(" ", "\u00a0")),
  ];
  return `${isCut ? "The answer was cut off at the token limit. " : ""}${parts.join(" · ")}`;
}

async function sendPrompt(signal) {
  const text = $("prompt").value;
  const [route, prompt] = $("chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content: text }] }]
    : ["v1/completions", { prompt: text }];
  const options = { max_tokens: $("max-tokens").valueAsNumber, stream: true, stream_options: { include_usage: true } };
  const response = await call(route, { method: "POST", body: JSON.stringify({ ...prompt, ...options }), signal });
  let isCut = false;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw errorFrom(chunk);
    for (const { text, delta, finish_reason } of chunk.choices) {
      following(() => $("answer").append(text ?? (delta.reasoning_content ?? "") + (delta.content ?? "")));
      isCut ||= finish_reason === "length";
    }
    if (chunk.usage) return [summary(chunk.usage, chunk.timings, isCut), isCut ? "faint warn" : "faint"];
  }
  throw new PlainError(BROKE_OFF);
}

let inFlight = null;

// A click comes before the form's validation, which must not keep an answer from being stopped.
$("send").onclick = (event) => {
  if (!inFlight) return;
  event.preventDefault();
  inFlight.abort();
};

$("try").onsubmit = async (event) => {
  event.preventDefault();
  const { signal } = (inFlight = new AbortController());
  [$("send").textContent, $("answer").textContent, $("outcome").textContent] = ["Stop", "", ""];
  $("outcome").scrollIntoView({ block: "nearest" });
  const [textContent, className] = await sendPrompt(signal).catch((error) => [
    signal.aborted ? "Stopped." : error instanceof PlainError ? error.message : BROKE_OFF,
    "bad",
  ]);
  following(() => Object.assign($("outcome"), { textContent, className }));
  [inFlight, $("send").textContent] = [null, "Send"];
};
