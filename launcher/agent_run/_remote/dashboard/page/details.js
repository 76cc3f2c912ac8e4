// One run's own page.
import { $, clock, fromTemplate, gently, offer, setBadge, setShown, setText, showList, spelt } from "./dom.js";
import { followOutput } from "./output.js";
import { isLive, labelOf, showBudgets, showControls, showEvent, stateOf } from "./runs.js";
import { act, ask, look, sleep } from "./server.js";

const POLL_MS = 1000;
const byPlace = (_, index) => index;
const showLines = (list, lines) => showList(list, "#line", lines, byPlace, setText);

function factsOf(run, host) {
  const status = run.exit_status === null ? "" : `, exit status ${run.exit_status}`;
  return [
    ["Ending", run.outcome && `${run.outcome}${status}: ${run.reason}`],
    ["Command", run.line],
    ["Grants", run.grants.join("\n") || "none"],
    ["Rules", run.rule_rows.map((row) => row.join(" ")).join("\n")],
    ["Workspace", run.workspace],
    ["Run", [run.id, `on ${host}`, run.isolation, `attempt ${run.attempt}`].join(" · ")],
    ["Agent type", run.agent],
    ["Tenant", run.tenant],
    ["Parent", run.parent ?? run.for_run],
    ["Token", run.token],
    ["Started", clock(run.started)],
    ["Ended", run.ended && clock(run.ended)],
  ].filter(([, value]) => value);
}

function showPatch(pane, patch) {
  const tones = { "+": "good", "-": "bad", "@": "wait" };
  const lines = (patch ?? "It is too long for this page. Use: agent-ctl diff").split("\n").slice(0, 2000);
  const span = (line) => Object.assign(document.createElement("span"), { textContent: `${spelt(line)}\n`, className: tones[line[0]] ?? "" });
  pane.replaceChildren(...lines.map(span), ...(lines.length === 2000 ? ["The rest is left out. Use: agent-ctl diff"] : []));
}

async function showChanges(page, host, run) {
  const note = $(".changes-note", page);
  setText(note, "Comparing…");
  try {
    const { changes, omitted, notes } = await look(host, { about: "changes", run: run.id });
    const count = !changes.length ? "It changed nothing." : omitted && `${omitted} more paths are not shown.`;
    setText(note, [count, ...notes].filter(Boolean).join("\n"));
    showList($(".changes", page), "#change", changes, (one) => one.path, (row, one) => {
      setText($("summary", row), `${one.change} ${one.path} (${one.summary})`);
      showPatch($(".patch", row), one.patch);
    });
  } catch (error) {
    setText(note, error.message);
  }
}

function showFiles(page, host, run, hasSnapshot) {
  const undo = $("[data-verb=undo]", page);
  const go = () => act(`Undo ${labelOf(run)}`, host, { verb: "undo", runs: [run.id] }, undo);
  const warning = "Its changes to files are put back. A file that has changed since is left alone.";
  setShown($(".files", page), hasSnapshot);
  if (!hasSnapshot) setText($(".changes-note", page), "They were not recorded. Launch with --snapshot.");
  offer(undo, hasSnapshot && !isLive(run));
  undo.onclick = () => ask(`Undo ${labelOf(run)}?`, warning, "Undo", go, false);
  $("[data-verb=diff]", page).onclick = () => showChanges(page, host, run);
}

function show(page, host, { run, spending, denials, effects, events, has_snapshot }) {
  setText($(".name", page), labelOf(run));
  setBadge($(".badge", page), ...stateOf(run));
  showControls(page, run, host);
  showList($("dl", page), "#fact", factsOf(run, host), ([name]) => name, (row, [name, value]) => {
    setText($("dt", row), name);
    setText($("dd", row), value);
  });
  showBudgets($(".budgets", page), run.left);
  showLines($(".spending", page), spending);
  showLines($(".denials", page), denials);
  const told = (one) => [`${one.kind} ${one.name}: ${one.state}`, one.detail, one.note].filter(Boolean).join(" · ");
  showLines($(".effects", page), effects.map(told));
  showFiles(page, host, run, has_snapshot);
  showList($(".events", page), "#event", events, (event) => event.seq, (item, event) => showEvent(item, event));
}

// It goes on until the page is replaced.
export async function openDetails(host, id) {
  const page = fromTemplate("#run-page");
  let isFirst = true;
  for (const button of page.querySelectorAll(".buttons button")) button.hidden = button.dataset.verb !== "diff";
  $("#details").replaceChildren(page);
  while (page.isConnected) {
    try {
      const answer = await look(host, { about: "details", run: id });
      const change = () => {
        setText($(".problem", page), "");
        show(page, host, answer);
      };
      isFirst ? change() : gently(change);
      if (isFirst) {
        $(".name", page).focus({ preventScroll: true });
        followOutput($(".output", page), host, answer.run);
      }
      isFirst = false;
    } catch (error) {
      gently(() => setText($(".problem", page), `This may be out of date: ${error.message}`));
    }
    await sleep(POLL_MS);
  }
}
