// The header with its switches, the poll, and the choice between the overview and one run's page.
import { openDetails } from "./details.js";
import { $, gently, plural, setEnabled, setTextNow } from "./dom.js";
import { ofAll, showOverview } from "./overview.js";
import { isLive } from "./runs.js";
import "./search.js";
import { STALE_MS, ask, call, heard, isStale, send } from "./server.js";

const POLL_MS = 500;
let trouble = "";

function takeSecret() {
  if (location.hash.length > 1) {
    sessionStorage.secret = location.hash.slice(1);
    history.replaceState(null, "", location.pathname + location.search);
  }
}

function showHeader(state) {
  const silent = state.machines.filter((machine) => machine.status !== "confirmed").length;
  const waiting = ofAll(state, "approvals").length + ofAll(state, "awaiting_hosts").length;
  const counts = [plural(ofAll(state, "runs").filter(isLive).length, "live run"), waiting && `${waiting} waiting`, silent && `${silent} unreachable`];
  setTextNow($("#summary"), counts.filter(Boolean).join(", "));
  setEnabled($("#switch-on"), state.machines[0].switches.some((one) => one.scope === "global" && !one.origin));
  setTextNow($("#switch-off"), state.fleet ? "This machine off" : "Turn off");
  $("#fleet-off").hidden = $("#fleet-on").hidden = !state.fleet;
  const isHeld = ofAll(state, "switches").some((one) => one.origin?.endsWith("fleet") && one.scope === "global");
  setEnabled($("#fleet-on"), Boolean(state.fleet?.is_off) || isHeld);
}

function render() {
  const { state } = heard;
  document.body.classList.toggle("stale", isStale());
  $("#stale").hidden = !isStale();
  const age = state ? `What you see is ${Math.round((performance.now() - heard.at) / 1000)} s old. ` : "";
  setTextNow($("#stale"), state || trouble ? `Not connected. ${age}${trouble} In a shell, agent-ctl off still works.` : "Connecting…");
  if (!state) return;
  showHeader(state);
  gently(() => showOverview(state));
}

async function poll() {
  const askedAt = performance.now();
  try {
    Object.assign(heard, { state: await call("api/state", null, 2 * STALE_MS), at: askedAt });
    trouble = "";
  } catch (error) {
    trouble = error.name === "Error" ? `${error.message}.` : "";
  }
  setTimeout(poll, POLL_MS);
  render();
}

function route() {
  const { host, run } = Object.fromEntries(new URLSearchParams(location.search));
  $("#overview").hidden = Boolean(run);
  $("#details").hidden = !run;
  if (run) openDetails(host, run);
  else $("#details").replaceChildren();
}

// The secret belongs to this tab, so its links are followed in place.
function onLink(event) {
  const link = event.target.closest("a[href]");
  if (!link) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  route();
  scrollTo(0, 0);
  if (!$("#overview").hidden) $("#search input").focus({ preventScroll: true });
}

function wireSwitch(id, fleet, wanted, text) {
  const where = fleet ? "the whole fleet" : "this machine";
  const go = (reason) => send(`Turn ${where} ${wanted}`, "api/switch", { state: wanted, fleet, reason });
  $(id).onclick = () => ask(`Turn ${where} ${wanted}?`, text, `Turn ${wanted}`, go);
}

takeSecret();
addEventListener("hashchange", takeSecret);
addEventListener("popstate", route);
addEventListener("click", onLink);
wireSwitch("#switch-off", false, "off", "Every run is killed at once, and launches are blocked.");
wireSwitch("#switch-on", false, "on", "Launches are allowed again. You can then bring back the detached runs that were killed.");
wireSwitch("#fleet-off", true, "off", "Every run on every machine is killed at once, and launches are blocked.");
wireSwitch("#fleet-on", true, "on", "A machine that was turned off locally stays off.");
setInterval(render, 250);
route();
poll();
