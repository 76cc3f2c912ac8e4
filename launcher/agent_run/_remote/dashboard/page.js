// Whatever comes from a run reaches the page only through setText.
"use strict";

const POLL_MS = 500;
const STALE_MS = 3000;
const ENDINGS = {
  "user-killed": "stopped",
  "toggle-killed": "switched off",
  "limit-exceeded": "limit exceeded",
};

const $ = (selector, root = document) => root.querySelector(selector);
let state = null;
let heardAt = -Infinity;
let trouble = "";

function takeSecret() {
  if (location.hash.length > 1) {
    sessionStorage.secret = location.hash.slice(1);
    history.replaceState(null, "", location.pathname);
  }
}

async function call(path, body, patience = 90000) {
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

// Control and direction characters are spelt out, so that a name cannot pass for another.
function setText(element, text) {
  const shown = String(text ?? "").replace(/(?!\n)[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
  if (element.textContent !== shown) element.textContent = shown;
}

function setBadge(element, text, tone) {
  setText(element, text);
  element.className = `badge ${tone}`;
}

// Elements are kept from one poll to the next, or a tap could land on one that has just been replaced.
function showList(parent, template, items, keyOf, update) {
  const known = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const keys = new Set(items.map(keyOf));
  for (const [key, child] of known) if (!keys.has(key)) child.remove();
  items.forEach((item, index) => {
    const element = known.get(keyOf(item)) ?? $(template).content.firstElementChild.cloneNode(true);
    element.dataset.key = keyOf(item);
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
    update(element, item);
  });
}

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
const isLive = (run) => run.state !== "ended";
const isStale = () => performance.now() - heardAt > STALE_MS;

// Only the server says that a run has ended. A countdown that reaches zero proves nothing.
function stateOf(run) {
  if (!isLive(run)) return [ENDINGS[run.outcome] ?? run.outcome, ["crashed", "lost"].includes(run.outcome) ? "bad" : ""];
  if (isStale()) return [`was ${run.state}`, ""];
  if (run.state === "running") return ["running", "good"];
  if (run.state !== "grace" && run.state !== "stop-requested") return [run.state, "wait"];
  const left = Math.ceil((run.grace_remaining ?? 0) - (performance.now() - heardAt) / 1000);
  return [left > 0 ? `stopping, kill in ${left} s` : "killing…", "bad"];
}

function showRun(card, run, host) {
  const label = run.name ?? run.agent;
  setText($(".name", card), label);
  setBadge($(".badge", card), ...stateOf(run));
  const facts = [
    run.id,
    run.name && run.agent,
    run.tenant && `tenant ${run.tenant}`,
    run.parent && `sub-agent of ${run.parent}`,
    run.for_run && `errand of ${run.for_run}`,
    run.attempt > 1 && `attempt ${run.attempt}`,
    isLive(run) ? `since ${clock(run.started)}` : `ended ${clock(run.ended)}`,
    isLive(run) && (run.grants.join(", ") || "no grants"),
  ];
  setText($(".facts", card), facts.filter(Boolean).join(" · "));
  setText($(".command", card), run.command.join(" ").replaceAll("\n", " "));
  setText($(".reason", card), run.reason);
  const isStopping = ["grace", "stop-requested"].includes(run.state);
  const offered = {
    output: isLive(run) || run.detached,
    pause: isLive(run) && !isStopping && run.state !== "paused",
    unpause: run.state === "paused",
    stop: isLive(run) && !isStopping,
    kill: isLive(run),
  };
  card.outputPath = run.detached && `api/output?${new URLSearchParams({ host, run: run.id })}`;
  for (const button of card.querySelectorAll("button")) {
    const verb = button.dataset.verb;
    const go = (reason) => send(`${button.textContent} ${label}`, "api/act", { host, action: { verb, runs: [run.id], reason } });
    button.hidden = !offered[verb];
    button.onclick = () => {
      if (verb === "output") toggleOutput(card, button);
      else if (verb === "kill") ask(`Kill ${label}?`, "It gets no time to save its work.", "Kill", go);
      else go(null);
    };
  }
}

function toggleOutput(card, button) {
  const pane = $(".output", card);
  pane.hidden = !pane.hidden;
  button.setAttribute("aria-expanded", !pane.hidden);
  loadOutput(card);
}

async function loadOutput(card) {
  const pane = $(".output", card);
  if (pane.hidden) return;
  if (!card.outputPath) return setText(pane, "Its output goes to its caller. Launch with --detach to see it here.");
  const answer = await call(card.outputPath, null, STALE_MS).catch(() => ({}));
  if (answer.text === undefined) return;
  const isAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 8;
  setText(pane, answer.text || "No output yet.");
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

function showMachine(section, machine) {
  setText($(".host", section), machine.host);
  const runs = machine.runs ?? [];
  const switches = machine.switches ?? [];
  const whole = switches.filter((one) => one.scope === "global").map((one) => one.state);
  const live = runs.filter(isLive);
  if (machine.status !== "confirmed") setBadge($(".badge", section), "unreachable", "bad");
  else if (whole.includes("off")) setBadge($(".badge", section), live.length ? `off, ${live.length} still live` : "off", "bad");
  else setBadge($(".badge", section), whole.length ? "draining" : "on", whole.length ? "wait" : "good");
  const notes = [
    ...switches.map((one) => `${one.origin ?? "local"} ${one.scope} is ${one.state}, by ${one.actor ?? "a fault"}: ${one.reason}`),
    ...(machine.problems ?? []).map((problem) => `What runs there is unknown: ${problem}.`),
    machine.problem,
    machine.omitted && `${machine.omitted} more runs are not shown.`,
    machine.runs && !live.length && "Nothing is running.",
  ];
  setText($(".notes", section), notes.filter(Boolean).join("\n"));
  showList($(".runs", section), "#run", runs, (run) => run.id, (card, run) => showRun(card, run, machine.host));
}

function showApproval(card, { host, id, run, name, key, detail }) {
  setText($(".name", card), name);
  setText($(".facts", card), [host, `run ${run}`, key !== id && `key ${key}`].filter(Boolean).join(" · "));
  setText($(".reason", card), detail && `The agent says: ${detail}`);
  for (const button of card.querySelectorAll("button")) {
    const verb = button.dataset.verb;
    const go = (reason) => send(`${button.textContent} ${name}`, "api/act", { host, action: { verb, effect: id, reason } });
    button.onclick = () => (verb === "deny" ? go(null) : ask(`Approve ${name}?`, detail, "Approve", go));
  }
}

function showQuestion(card, { host, run, name, grant, since, shown: wanted }) {
  setText($(".name", card), wanted);
  setText($(".facts", card), [host, `run ${run}`, name, `since ${clock(since)}`].filter(Boolean).join(" · "));
  for (const button of card.querySelectorAll("button")) {
    const action = { verb: button.dataset.verb, runs: [run], grants: [grant] };
    const go = () => send(`${button.textContent} ${wanted}`, "api/act", { host, action });
    button.onclick = () => (action.verb === "refuse" ? go() : ask(`Allow ${wanted}?`, "The run keeps it for good.", "Allow", go, false));
  }
}

function showEvent(item, event) {
  setText($("time", item), clock(event.time));
  setText($(".type", item), event.type);
  const facts = [state.machines.length > 1 && event.host, event.run, event.actor && `by ${event.actor}`];
  setText($(".facts", item), facts.filter(Boolean).join(" · "));
  setText($(".reason", item), event.reason);
}

function render() {
  document.body.classList.toggle("stale", isStale());
  $("#stale").hidden = !isStale();
  const age = state ? `What you see is ${Math.round((performance.now() - heardAt) / 1000)} s old. ` : "";
  setText($("#stale"), state || trouble ? `Not connected. ${age}${trouble} In a shell, agent-ctl off still works.` : "Connecting…");
  if (!state) return;
  const ofAll = (name) => state.machines.flatMap(({ host, [name]: some }) => (some ?? []).map((one) => ({ ...one, host })));
  const silent = state.machines.filter((machine) => machine.status !== "confirmed").length;
  setText($("#summary"), plural(ofAll("runs").filter(isLive).length, "live run") + (silent ? `, ${silent} unreachable` : ""));
  $("#switch-on").hidden = !state.machines[0].switches.some((one) => one.scope === "global" && !one.origin);
  setText($("#switch-off"), state.fleet ? "This machine off" : "Turn off");
  $("#fleet-off").hidden = !state.fleet;
  const isHeld = ofAll("switches").some((one) => one.origin === "fleet" && one.scope === "global");
  $("#fleet-on").hidden = !(state.fleet && (state.fleet.is_off || isHeld));
  $("#broker").hidden = !state.fleet?.problem;
  setText($("#broker"), `The fleet cannot be seen: ${state.fleet?.problem}`);
  showList($("#machines"), "#machine", state.machines, (machine) => machine.host, showMachine);
  const approvals = ofAll("approvals");
  const questions = ofAll("awaiting_hosts");
  $("#approvals-section").hidden = !approvals.length && !questions.length;
  showList($("#questions"), "#question", questions, (one) => `${one.host} ${one.run} ${one.grant}`, showQuestion);
  showList($("#approvals"), "#approval", approvals, (one) => `${one.host} ${one.id}`, showApproval);
  const events = ofAll("events").sort((one, other) => other.time.localeCompare(one.time)).slice(0, 40);
  showList($("#events"), "#event", events, (event) => `${event.host} ${event.seq}`, showEvent);
}

function ask(title, text, verb, then, takesReason = true) {
  const dialog = $("#confirm");
  setText($("h2", dialog), title);
  setText($("p", dialog), text);
  setText($(".go", dialog), verb);
  $("input", dialog).value = "";
  $("label", dialog).hidden = !takesReason;
  $(".cancel", dialog).onclick = () => dialog.close();
  $(".go", dialog).onclick = () => {
    dialog.close();
    then($("input", dialog).value || null);
  };
  dialog.showModal();
}

function tell(text, tone) {
  $("#result").hidden = false;
  $("#result").className = `banner ${tone}`;
  setText($("#result"), text);
}

function told({ host, status, stopped, left = [], problems = [] }) {
  const ended = stopped ? `, ${plural(stopped.length, "run")} verified gone` : "";
  const notes = [...left.map((one) => `run ${one.run} is NOT gone`), ...problems];
  return [`${host}: ${status === "confirmed" ? `done${ended}` : `NOT confirmed (${status})`}`, ...notes].join("; ");
}

async function send(what, path, body) {
  tell(`${what}: waiting for confirmation…`, "wait");
  try {
    const { machines } = await call(path, body);
    const isClean = machines.length && machines.every((one) => one.status === "confirmed" && !one.problems?.length);
    tell([what, ...(machines.length ? machines.map(told) : ["No machine has joined."])].join("\n"), isClean ? "good" : "bad");
  } catch (error) {
    tell(`${what}: NOT confirmed. ${error.message}`, "bad");
  }
}

function wireSwitch(id, fleet, wanted, text) {
  const where = fleet ? "the whole fleet" : "this machine";
  const go = (reason) => send(`Turn ${where} ${wanted}`, "api/switch", { state: wanted, fleet, reason });
  $(id).onclick = () => ask(`Turn ${where} ${wanted}?`, text, `Turn ${wanted}`, go);
}

async function poll() {
  const askedAt = performance.now();
  try {
    state = await call("api/state", null, 2 * STALE_MS);
    heardAt = askedAt;
    trouble = "";
  } catch (error) {
    trouble = error.name === "Error" ? `${error.message}.` : "";
  }
  render();
  await Promise.all([...document.querySelectorAll(".run")].map(loadOutput));
  setTimeout(poll, POLL_MS);
}

takeSecret();
addEventListener("hashchange", takeSecret);
$("#result").onclick = () => ($("#result").hidden = true);
wireSwitch("#switch-off", false, "off", "Every run is killed at once, and launches are blocked.");
wireSwitch("#switch-on", false, "on", "Launches are allowed again. Nothing is restarted.");
wireSwitch("#fleet-off", true, "off", "Every run on every machine is killed at once, and launches are blocked.");
wireSwitch("#fleet-on", true, "on", "A machine that was turned off locally stays off.");
setInterval(render, 250);
poll();
