// A run's output, drawn as a terminal would. The emulator is in a worker, so no output can freeze the switch.
import { setTextNow, spelt } from "./dom.js";
import { call, look, sleep } from "./server.js";

const POLL_MS = 500;
const BACKLOG_BYTES = 256 << 10;
const EMULATOR = globalThis.trustedTypes?.createPolicy("emulator", { createScriptURL: () => "emulator.js" });

function draw(pane, pieces) {
  const isAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 8;
  const spans = pieces.map(({ text, style }) => {
    const span = document.createElement("span");
    span.textContent = spelt(text);
    Object.assign(span.style, style);
    return span;
  });
  pane.replaceChildren(...spans);
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

// All that a relay of 759fade can give.
async function drawPlain(pane, host, run) {
  const { text } = await call(`api/output?${new URLSearchParams({ host, run: run.id })}`).catch(() => ({}));
  if (text && spelt(text) !== pane.textContent) draw(pane, [{ text }]);
}

// It goes on until the pane is hidden or removed.
export async function followOutput(pane, host, run) {
  if (!run.detached && !run.logged) {
    return setTextNow(pane, "Its output goes only to its caller. Launch with --log or --detach to see it here.");
  }
  const worker = new Worker(EMULATOR?.createScriptURL("") ?? "emulator.js", { type: "module" });
  const isWanted = () => pane.isConnected && !pane.hidden && pane.worker === worker;
  let cursor = "";
  let isDrawing = false;
  let hasOutput = false;
  pane.worker = worker;
  worker.onmessage = ({ data }) => {
    isDrawing = false;
    if (isWanted()) draw(pane, data);
  };
  setTextNow(pane, "No output yet.");
  for (; isWanted(); await sleep(POLL_MS)) {
    if (isDrawing || !pane.offsetParent) continue;
    try {
      const answer = await look(host, { about: "output", run: run.id, cursor, backlog: BACKLOG_BYTES });
      cursor = answer.cursor;
      pane.classList.toggle("screen", Boolean(answer.size));
      if (answer.data) worker.postMessage({ data: answer.data, size: answer.size });
      isDrawing = Boolean(answer.data);
      hasOutput ||= isDrawing;
      if (answer.is_behind) cursor = ""; // it writes faster than this reads, so skip to the newest
    } catch (error) {
      if (error.isOutdated) await drawPlain(pane, host, run);
      else if (!hasOutput) setTextNow(pane, `Its output cannot be read: ${error.message}`);
    }
  }
  worker.terminate();
}
