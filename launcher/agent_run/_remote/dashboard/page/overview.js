// The first page: what waits for a person, each machine's runs, and the latest events.
import { $, clock, offer, plural, setBadge, setEnabled, setShown, setText, showList } from "./dom.js";
import { followOutput } from "./output.js";
import { isLive, showBudgets, showControls, showEvent, showSummary } from "./runs.js";
import { act, ask } from "./server.js";

export const ofAll = (state, name) =>
  state.machines.flatMap(({ host, [name]: some }) => (some ?? []).map((one) => ({ ...one, host })));

function showRun(card, run, host) {
  showSummary(card, run, host);
  showBudgets($(".budgets", card), isLive(run) ? run.left : []);
  showControls(card, run, host);
  const button = $("[data-verb=output]", card);
  offer(button, !run.account && (isLive(run) || run.detached || Boolean(run.logged)));
  button.onclick = () => {
    const pane = $(".output", card);
    pane.hidden = !pane.hidden;
    button.setAttribute("aria-expanded", !pane.hidden);
    if (!pane.hidden) followOutput(pane, host, run);
  };
}

function showOffer(card, { host, resumable }) {
  const button = $("button", card);
  setShown(card, Boolean(resumable));
  setEnabled(button, Boolean(resumable) && !button.isBusy);
  if (!resumable) return;
  const { count, names, selector } = resumable;
  setText($("p", card), `The switch killed ${plural(count, "run")}: ${names.join(", ")}${count > names.length ? ", …" : ""}`);
  button.onclick = () => act(`Bring back ${plural(count, "run")}`, host, { verb: "resume-all", ...selector }, button);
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
  showOffer($(".offer", section), machine);
  showBudgets($(".budgets", section), machine.budgets);
  showList($(".runs", section), "#run", runs, (run) => run.id, (card, run) => showRun(card, run, machine.host));
}

// One answer greys out both buttons.
function wireAnswers(card, answer) {
  const buttons = [...card.querySelectorAll("button")];
  for (const button of buttons) {
    setEnabled(button, !buttons.some((one) => one.isBusy));
    button.onclick = () => answer(button.dataset.verb, button);
  }
}

function showApproval(card, { host, id, run, name, key, detail }) {
  setText($(".name", card), name);
  setText($(".facts", card), [host, `run ${run}`, key !== id && `key ${key}`].filter(Boolean).join(" · "));
  setText($(".reason", card), detail && `The agent says: ${detail}`);
  wireAnswers(card, (verb, button) => {
    const go = (reason) => act(`${button.textContent} ${name}`, host, { verb, effect: id, reason }, button);
    return verb === "deny" ? go(null) : ask(`Approve ${name}?`, detail, "Approve", go);
  });
}

function showQuestion(card, { host, run, name, grant, since, shown: wanted }) {
  setText($(".name", card), wanted);
  setText($(".facts", card), [host, `run ${run}`, name, `since ${clock(since)}`].filter(Boolean).join(" · "));
  wireAnswers(card, (verb, button) => {
    const go = () => act(`${button.textContent} ${wanted}`, host, { verb, runs: [run], grants: [grant] }, button);
    return verb === "refuse" ? go() : ask(`Allow ${wanted}?`, "The run keeps it for good.", "Allow", go, false);
  });
}

export function showOverview(state) {
  setShown($("#broker"), Boolean(state.fleet?.problem));
  setText($("#broker"), `The fleet cannot be seen: ${state.fleet?.problem}`);
  showList($("#machines"), "#machine", state.machines, (machine) => machine.host, showMachine);
  const approvals = ofAll(state, "approvals");
  const questions = ofAll(state, "awaiting_hosts");
  setShown($("#approvals-section"), approvals.length + questions.length > 0);
  showList($("#questions"), "#question", questions, (one) => `${one.host} ${one.run} ${one.grant}`, showQuestion);
  showList($("#approvals"), "#approval", approvals, (one) => `${one.host} ${one.id}`, showApproval);
  const events = ofAll(state, "events").sort((one, other) => other.time.localeCompare(one.time)).slice(0, 40);
  showList($("#events"), "#event", events, (event) => `${event.host} ${event.seq}`, (item, event) =>
    showEvent(item, event, [state.machines.length > 1 && event.host, event.run]),
  );
}
