// The end of a run's log, as it grows.

import { call, runPath } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { clock, count } from "../format.js";
import { checkbox, command } from "../parts.js";

const MOST_LINES = 1000;

export function logTab(root, { signal, refresh }) {
  let [brief, shownBrief, offset] = [false, false, 0];
  const [box, foot] = [h("div.card.log", { tabindex: 0, role: "region", "aria-label": "Log" }), h("div.stack")];
  const toggle = checkbox("Only warnings and notes", brief, (checked) => refresh((brief = checked)));
  let isAtEnd = true;
  const follow = () => isAtEnd && box.scrollTo(0, box.scrollHeight);
  box.onscroll = () => (isAtEnd = box.scrollTop + box.clientHeight > box.scrollHeight - 30);
  new ResizeObserver(follow).observe(box);
  fill(root, h("div.row", h("h2.grows", "Log"), toggle), box, foot);

  return async (run) => {
    if (brief !== shownBrief) {
      [shownBrief, offset, isAtEnd] = [brief, 0, true];
      fill(box);
    }
    const page = await call(runPath(run.id, "/logs"), { query: { offset, last: MOST_LINES, brief }, signal });
    offset = page.offset;
    box.append(...page.lines.map(line));
    while (box.children.length > MOST_LINES) box.firstChild.remove();
    follow();
    const rest = [h("p.muted", `These are the last ${count(MOST_LINES)} lines. For all of them:`), command(`flash runs log ${run.id}`)];
    patch(foot, box.children.length === MOST_LINES && rest);
  };
}

function line({ time, level, text }) {
  return h("div", { "data-level": level }, h("time", { datetime: time }, clock(time)), h("span", level === "warning" && "warning: ", text));
}
