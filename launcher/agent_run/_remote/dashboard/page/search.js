// Searching every machine's history. A machine's matches are shown as they come.
import { $, plural, setText, showList } from "./dom.js";
import { showSummary } from "./runs.js";
import { heard, look } from "./server.js";

let current = null;

function show() {
  const { machines } = current;
  const runs = machines.flatMap(({ host, runs }) => runs.map((run) => ({ ...run, host })));
  const when = (run) => run.ended ?? run.started;
  runs.sort((one, other) => when(other).localeCompare(when(one)));
  showList($("#found"), "#match", runs, (run) => `${run.host} ${run.id}`, (card, run) =>
    showSummary(card, run, run.host, [machines.length > 1 && run.host]),
  );
  const hasMore = machines.some((one) => one.more);
  const count = machines.some((one) => one.isAsked) ? "Searching…" : `${plural(runs.length, "run")}${hasMore ? " so far" : ""}.`;
  const failed = machines.filter((one) => one.problem).map((one) => `${one.host} was not searched: ${one.problem}`);
  setText($("#found-section .notes"), [count, ...failed].join("\n"));
  $("#found-more").hidden = !hasMore;
  $("#found-section").hidden = false;
}

async function fetchMore(search, machine) {
  Object.assign(machine, { isAsked: true, more: false, problem: null });
  show();
  try {
    const { runs, more } = await look(machine.host, { about: "search", text: search.text, skip: machine.skip });
    const known = new Set(machine.runs.map((run) => run.id));
    machine.runs.push(...runs.filter((run) => !known.has(run.id)));
    Object.assign(machine, { more, skip: machine.skip + runs.length });
  } catch (error) {
    machine.problem = error.message;
  }
  machine.isAsked = false;
  if (search === current) show();
}

$("#search").onsubmit = (event) => {
  event.preventDefault();
  const machines = (heard.state?.machines ?? []).map(({ host }) => ({ host, runs: [], skip: 0 }));
  current = { text: $("#search input").value, machines };
  for (const machine of machines) fetchMore(current, machine);
};
$("#search input").oninput = ({ target }) => {
  if (target.value) return;
  current = null;
  $("#found-section").hidden = true;
  $("#found").replaceChildren();
};
$("#found-more").onclick = () => {
  for (const machine of current.machines.filter((one) => one.more)) fetchMore(current, machine);
};
