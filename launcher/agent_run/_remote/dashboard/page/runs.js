// What the overview, the search and a run's own page all show of a run.
import { $, clock, offer, setBadge, setText, showList } from "./dom.js";
import { act, ask, heard, isStale } from "./server.js";

const ENDINGS = { "user-killed": "stopped", "toggle-killed": "switched off", "limit-exceeded": "limit exceeded" };

export const isLive = (run) => run.state !== "ended";
export const labelOf = (run) => run.name ?? run.agent;

// Only the server says that a run has ended. A countdown that reaches zero proves nothing.
export function stateOf(run) {
  if (!isLive(run)) return [ENDINGS[run.outcome] ?? run.outcome, ["crashed", "lost"].includes(run.outcome) ? "bad" : ""];
  if (isStale()) return [`was ${run.state}`, ""];
  if (run.state === "running") return ["running", "good"];
  if (run.state !== "grace" && run.state !== "stop-requested") return [run.state, "wait"];
  const left = Math.ceil((run.grace_remaining ?? 0) - (performance.now() - heard.at) / 1000);
  return [left > 0 ? `stopping, kill in ${left} s` : "killing…", "bad"];
}

export function showSummary(card, run, host, more = []) {
  setText($(".name", card), labelOf(run));
  if (!run.account) $(".name", card).href = `?${new URLSearchParams({ host, run: run.id })}`;
  setBadge($(".badge", card), ...stateOf(run));
  const facts = [
    ...more,
    run.id,
    run.account && `account ${run.account}`,
    run.name && run.agent,
    run.tenant && `tenant ${run.tenant}`,
    run.parent && `sub-agent of ${run.parent}`,
    run.for_run && `follow-up of ${run.for_run}`,
    run.attempt > 1 && `attempt ${run.attempt}`,
    isLive(run) ? `since ${clock(run.started)}` : `ended ${clock(run.ended)}`,
    isLive(run) && (run.grants.join(", ") || "no grants"),
  ];
  setText($(".facts", card), facts.filter(Boolean).join(" · "));
  setText($(".command", card), run.command.join(" ").replaceAll("\n", " "));
  setText($(".reason", card), run.reason);
}

export function showBudgets(parent, budgets = []) {
  showList(parent, "#budget", budgets, (one) => one.name, (row, { name, spent, limit, left }) => {
    Object.assign($("meter", row), { max: limit, high: 0.8 * limit, optimum: 0, value: spent, ariaLabel: name });
    setText($("span", row), `${name}: ${left}`);
  });
}

export function showControls(parent, run, host) {
  const label = labelOf(run);
  const isStopping = ["grace", "stop-requested"].includes(run.state);
  const offered = {
    pause: isLive(run) && !isStopping && run.state !== "paused" && !run.account,
    unpause: run.state === "paused" && !run.account,
    stop: isLive(run) && !isStopping,
    kill: isLive(run),
    resume: !isLive(run) && !run.sandbox && !run.parent && !run.for_run,
  };
  for (const [verb, isOffered] of Object.entries(offered)) {
    const button = $(`[data-verb=${verb}]`, parent);
    if (!button) continue;
    const go = (reason) => act(`${button.textContent} ${label}`, host, { verb, runs: [run.id], reason }, button);
    offer(button, isOffered);
    button.onclick = () => {
      if (verb === "kill") ask(`Kill ${label}?`, "It gets no time to save its work.", "Kill", go);
      else if (verb === "resume") ask(`Resume ${label}?`, "It starts again, in the background.", "Resume", go, false);
      else go(null);
    };
  }
}

export function showEvent(item, event, where = []) {
  const isFlip = event.type === "sandbox-toggled" && event.state;
  const scope = isFlip && event.scope !== "global" ? ` for ${event.scope}` : "";
  setText($("time", item), clock(event.time));
  setText($(".type", item), isFlip ? `${event.origin ?? "master"} switch ${event.state}${scope}` : event.type);
  const facts = [...where, isFlip && event.type, event.actor && `by ${event.actor}`];
  setText($(".facts", item), facts.filter(Boolean).join(" · "));
  setText($(".reason", item), event.reason);
}
