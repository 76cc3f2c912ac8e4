// Asking the dashboard's server, and telling the person what came of it.
import { $, plural, setEnabled, setTextNow } from "./dom.js";

const JOB_POLL_MS = 300;
const KEPT_RESULTS = 4;
export const STALE_MS = 3000;

export const heard = { state: null, at: -Infinity };
export const isStale = () => performance.now() - heard.at > STALE_MS;
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function call(path, body, patience = 60000) {
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${sessionStorage.secret}` },
    signal: AbortSignal.timeout(patience),
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

async function finished(path, body) {
  let answer = await call(path, body);
  while (answer.job) {
    await sleep(JOB_POLL_MS);
    answer = await call("api/job", { job: answer.job });
  }
  return answer;
}

export async function look(host, query) {
  const answer = await finished("api/look", { host, query });
  if (answer.status !== "confirmed") throw Object.assign(new Error(answer.problems.join("; ")), { isOutdated: answer.is_outdated });
  if (answer.found === false) throw new Error("this machine has no such run");
  return answer;
}

function told({ host, status, stopped, resumed, restored, undo, left = [], problems = [] }) {
  const did = [
    stopped && `${plural(stopped.length, "run")} verified gone`,
    resumed && `${plural(resumed.length, "run")} resumed`,
    restored !== undefined && `${plural(restored, "path")} put back`,
  ];
  const head = status === "confirmed" ? ["done", ...did].filter(Boolean).join(", ") : `NOT confirmed (${status})`;
  const notes = [...left.map((one) => `run ${one.run} is NOT gone`), ...problems];
  return [`${host}: ${head}`, ...notes, ...(undo ? [`to undo this undo: agent-ctl undo ${undo}`] : [])].join("; ");
}

// Each action has a line of its own, newest first. Only good news makes way.
export async function send(what, path, body, button) {
  const list = $("#result [role=status]");
  const line = document.createElement("p");
  const tell = (text, tone) => {
    setTextNow(line, text);
    line.className = tone;
    list.prepend(line);
    for (const old of [...list.querySelectorAll(".good")].slice(KEPT_RESULTS)) old.remove();
    $("#result").hidden = false;
  };
  tell(`${what}: waiting for confirmation…`, "wait");
  if (button) setEnabled(button, !(button.isBusy = true));
  try {
    const { machines } = await finished(path, body);
    const isClean = machines.length && machines.every((one) => one.status === "confirmed" && !one.problems?.length);
    tell([what, ...(machines.length ? machines.map(told) : ["No machine has joined."])].join("\n"), isClean ? "good" : "bad");
  } catch (error) {
    tell(`${what}: NOT confirmed. ${error.message}`, "bad");
  }
  await sleep(STALE_MS / 2); // until the page shows the result
  if (button) button.isBusy = false;
}

export const act = (what, host, action, button) => send(what, "api/act", { host, action }, button);

export function ask(title, text, verb, then, takesReason = true) {
  const dialog = $("#confirm");
  setTextNow($("h2", dialog), title);
  setTextNow($("p", dialog), text);
  setTextNow($(".go", dialog), verb);
  $("input", dialog).value = "";
  $("label", dialog).hidden = !takesReason;
  $(".cancel", dialog).onclick = () => dialog.close();
  $(".go", dialog).onclick = () => {
    dialog.close();
    then($("input", dialog).value || null);
  };
  dialog.showModal();
}

$("#result button").onclick = () => {
  $("#result [role=status]").replaceChildren();
  $("#result").hidden = true;
};
