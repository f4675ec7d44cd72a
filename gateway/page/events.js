// Draws a status's events, and a notice of the last loss, which stays until it is dismissed.

import { $, counted, node, update } from "./dom.js";

const UNITS = { day: 86400, hour: 3600, minute: 60 };
const clock = (event) => new Date(1000 * event.time).toLocaleTimeString("en-GB");
const dismissed = () => JSON.parse(sessionStorage.getItem("dismissed")) ?? {};

let losses = [];

function age(seconds) {
  const [unit, length] = Object.entries(UNITS).find(([, length]) => seconds >= length) ?? [];
  return unit ? `${counted(Math.floor(seconds / length), unit)} ago` : "under a minute ago";
}

export function drawEvents({ events, time }) {
  const items = events.toReversed().map((event) =>
    node(
      "li",
      { "data-key": `${event.time} ${event.kind} ${event.id}` },
      node("span", { class: event.kind === "loss" ? "bad" : "" }, event.message),
      " ",
      node("small", {}, `${clock(event)}, `, age(time - event.time)),
    ),
  );
  update($("events"), ...(items.length ? items : [node("li", { class: "faint" }, "Nothing has been lost, restarted, drained or resized.")]));

  losses = events.filter((event) => event.kind === "loss");
  // Routers date one loss a little differently, and the gateway may change its router.
  const unseen = losses.filter((event) => !(event.time < dismissed()[event.id] + 1));
  const last = unseen.at(-1);
  $("notice").hidden = !last;
  const earlier = unseen.length > 1 ? ` The events list ${unseen.length - 1} earlier ${unseen.length > 2 ? "losses" : "loss"}.` : "";
  update($("loss"), last ? `${clock(last)} ${last.message}${earlier}` : "");
  update($("loss-age"), last ? `(${age(time - last.time)})` : "");
}

$("dismiss").onclick = () => {
  sessionStorage.setItem("dismissed", JSON.stringify(Object.fromEntries(losses.map((event) => [event.id, event.time]))));
  $("notice").hidden = true;
};
