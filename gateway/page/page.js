// Fetches /status once a second, and says in the header how the mesh is. mesh.js and events.js draw the rest.

import { PlainError, call } from "./api.js";
import { $, set, update } from "./dom.js";
import { drawEvents } from "./events.js";
import { drawMesh } from "./mesh.js";
import "./prompt.js";

const POLL_MS = 1000;
const LATE_MS = 2000; // without an answer for this long, what is shown counts as out of date
const TIMEOUT_MS = 10000;

const main = document.querySelector("main");
let keyWasWrong = false;
let pollNow = () => {};

function showState(state, color, why = "") {
  update($("state"), state);
  update($("why"), why);
  set($("health"), "class", color);
}

function showStatus(status) {
  [main.hidden, $("unlock").hidden] = [false, true];
  set(main, "class", "");
  drawMesh(status);
  drawEvents(status);
  const [state, color] = !status.ready ? ["not ready", "bad"] : status.problems.length ? ["degraded", "warn"] : ["ready", "good"];
  showState(state, color, status.problems.join(" "));
}

function showOutOfDate(why) {
  showState("out of date", "bad", why);
  set(main, "class", "stale");
}

// A wrong key is forgotten, so that the later checks do not fill the log with refusals.
function askForKey(sentKey) {
  if (sentKey !== sessionStorage.getItem("key")) return; // another has been entered since
  sessionStorage.removeItem("key");
  keyWasWrong ||= Boolean(sentKey);
  showState(keyWasWrong ? "that key is wrong" : "locked", "bad");
  const isNews = $("unlock").hidden || sentKey;
  [main.hidden, $("unlock").hidden] = [true, false];
  if (isNews) {
    $("key").focus();
    $("key").select();
  }
}

async function poll() {
  const key = sessionStorage.getItem("key");
  const late = setTimeout(() => main.className || showOutOfDate("The gateway or its router is not answering."), LATE_MS);
  try {
    showStatus(await (await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json());
    keyWasWrong = false;
  } catch (error) {
    if (error.status === 401) askForKey(key);
    else showOutOfDate(error instanceof PlainError ? error.message : "The gateway's answer cannot be read.");
  } finally {
    clearTimeout(late);
  }
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  pollNow();
};

async function pollForever() {
  while (true) {
    await poll();
    await new Promise((resolve) => setTimeout((pollNow = resolve), POLL_MS));
  }
}

pollForever();
