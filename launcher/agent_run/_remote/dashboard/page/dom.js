// Changing the page. Whatever comes from a run reaches it only through setText.

// A row must not move under a finger. So for a while after a tap only badges change, and buttons go grey.
const STILL_AFTER_TAP_MS = 2500;
const STILL_UNDER_POINTER_MS = 1000;
const DOUBLE_TAP_MS = 500;
const DOUBLE_TAP_PIXELS = 24;
let stillUntil = 0;
let isStill = false;
let lastTap = { time: -Infinity };

export const $ = (selector, root = document) => root.querySelector(selector);
export const fromTemplate = (name) => $(name).content.firstElementChild.cloneNode(true);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function clock(time) {
  const moment = new Date(time);
  const day = moment.toDateString() === new Date().toDateString() ? "" : `${moment.toLocaleDateString()} `;
  return day + moment.toLocaleTimeString([], { hourCycle: "h23" });
}

// For changes that the person did not ask for.
export function gently(change) {
  isStill = performance.now() < stillUntil;
  try {
    change();
  } finally {
    isStill = false;
  }
}

// Thousands of accents on one letter crash the tab, and the switch with it.
const PILED_MARKS = /[\p{M}\p{Grapheme_Extend}\p{Emoji_Modifier}]{16,}/gu;

// Control and direction characters are spelt out, so that a name cannot pass for another.
export const spelt = (text) =>
  String(text ?? "")
    .replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`)
    .replace(PILED_MARKS, "…");

export function setTextNow(element, text) {
  if (element.textContent !== spelt(text)) element.textContent = spelt(text);
}

export function setText(element, text) {
  if (!isStill) setTextNow(element, text);
}

export function setBadge(element, text, tone) {
  setTextNow(element, text);
  element.className = `badge ${tone}`;
}

export function setShown(element, isShown) {
  if (isStill) return;
  if (!isShown && element.contains(document.activeElement)) keepFocusNear(element);
  element.hidden = !isShown;
}

function keepFocusNear(element) {
  const card = element.parentElement.closest(".card, #details");
  ((card && $(".name", card)) ?? $("#search input")).focus({ preventScroll: true });
}

// Not `disabled`, which would take the keyboard's focus away.
export const setEnabled = (button, isEnabled) => button.setAttribute("aria-disabled", !isEnabled);

export function offer(button, isOffered) {
  setShown(button, isOffered);
  setEnabled(button, isOffered && !button.isBusy);
}

// Elements are kept from one poll to the next, or a tap could land on one that has just been replaced.
export function showList(parent, template, items, keyOf, update) {
  const known = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const keys = items.map((item, index) => String(keyOf(item, index)));
  const wanted = new Set(keys);
  for (const [key, child] of known) {
    if (wanted.has(key)) continue;
    for (const button of child.querySelectorAll("button")) setEnabled(button, false);
    if (!isStill && child.contains(document.activeElement)) keepFocusNear(child);
    if (!isStill) child.remove();
  }
  const focused = document.activeElement;
  items.forEach((item, index) => {
    if (isStill && !known.has(keys[index])) return;
    const element = known.get(keys[index]) ?? fromTemplate(template);
    element.dataset.key = keys[index];
    if (!isStill && parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
    update(element, item);
  });
  if (parent.contains(focused) && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function holdStill(ms) {
  stillUntil = Math.max(stillUntil, performance.now() + ms);
}

// The second tap of a double tap does nothing, even if a dialog has come or gone beneath it.
function onClick(event) {
  const button = event.target.closest("button");
  if (!button) return;
  const distance = Math.hypot(event.pageX - lastTap.x, event.pageY - lastTap.y);
  const isSoon = event.timeStamp - lastTap.time < DOUBLE_TAP_MS;
  const isSecond = event.detail > 1 || (event.detail === 1 && isSoon && distance < DOUBLE_TAP_PIXELS);
  if (event.detail) lastTap = { time: event.timeStamp, x: event.pageX, y: event.pageY };
  if (button.closest("main, dialog")) holdStill(STILL_AFTER_TAP_MS);
  if (isSecond || button.getAttribute("aria-disabled") === "true") {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", onClick, true);
for (const kind of ["pointerdown", "pointermove"]) {
  addEventListener(kind, (event) => event.target.closest?.("main button") && holdStill(STILL_UNDER_POINTER_MS), true);
}
