// The small pieces that pages are made of.

import { h } from "./dom.js";
import { sentence, words } from "./format.js";

const TONES = {
  good: ["done", "better", "ready", "completed", "awake"],
  bad: ["failed", "worse"],
  busy: ["running", "provisioning", "starting", "waking"],
  warn: ["queued", "no clear change"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const badge = (state, tone = toneOf(state)) => h("span.badge", { class: tone }, words(state));
export const runAddress = (id, tab = "") => `#/runs/${encodeURIComponent(id)}${tab && `/${tab}`}`;
export const runLink = (id) => h("a.id", { href: runAddress(id) }, id);
export const isLive = (run) => !run.ended_at || run.attempts.some((attempt) => attempt.state !== "ended");

export const button = (label, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, label);

export function tile(label, value, note, ...more) {
  return h("div.tile", h("div.label", label), h("div.value", value), more, note && h("div.note", note));
}

export const bar = (value, max, label, tone) => h("progress", { value, max: max || 1, "aria-label": label, class: tone });

export const card = (title, ...content) => h("section.card", h("h2", title), content);

export const notice = (tone, title, ...content) => h("div.notice", { class: tone }, h("strong", title), content);

// A column is a heading, or [heading, class].
export function table(label, columns, rows) {
  const pairs = columns.map((column) => (Array.isArray(column) ? column : [column]));
  const head = h("tr", pairs.map(([heading, kind]) => h("th", { scope: "col", class: kind }, heading)));
  const labels = [...head.children].map((heading) => heading.textContent); // For a narrow screen, which has no head.
  const cell = (content, at) => h("td", { class: pairs[at][1], "data-label": labels[at] }, h("div", content));
  const body = rows.map((cells) => h("tr", cells.map(cell)));
  const frame = { tabindex: 0, role: "region", "aria-label": label }; // So that the keyboard can scroll it.
  return h("div.scrolls", frame, h("table", h("thead", head), h("tbody", body)));
}

export function choices(label, options, chosen, choose) {
  const one = ([value, text]) => button(text, () => choose(value), { "aria-pressed": String(value === chosen) });
  return h("div.choices", { role: "group", "aria-label": label }, options.map(one));
}

export function checkbox(label, checked, change) {
  return h("label.check", h("input", { type: "checkbox", checked, onchange: (event) => change(event.target.checked) }), label);
}

export function command(text) {
  async function copy({ currentTarget: pressed }) {
    getSelection().selectAllChildren(pressed.previousSibling); // Without HTTPS there is no clipboard to write to.
    await navigator.clipboard?.writeText(text).then(() => (pressed.textContent = "Copied"), () => {});
    setTimeout(() => (pressed.textContent = "Copy"), 1500);
  }
  return h("div.command", h("code", text), button("Copy", copy, { class: "quiet" }));
}

export const empty = (title, advice, ...more) => h("div.empty", h("h2", title), h("p", advice), more);

// The server's messages put commands and keys between backticks.
export const prose = (message) => sentence(message).split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

export function confirm(title, text, action) {
  const buttons = [h("button", { autofocus: true }, "Keep it"), h("button.danger", { value: "yes" }, action)];
  const form = h("form", { method: "dialog" }, h("h2", title), h("p", text), h("div.row.end", buttons));
  const dialog = document.body.appendChild(h("dialog", { "aria-label": title }, form));
  dialog.showModal();
  // The second click of a double click may land on one of these buttons.
  form.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  return new Promise((answer) => {
    dialog.onclose = () => {
      dialog.remove();
      answer(dialog.returnValue === "yes");
    };
  });
}
