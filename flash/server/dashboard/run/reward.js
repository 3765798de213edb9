// What stands beside a scored answer: its prompt, and its reward's parts and reason.

import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { message, text } from "../messages.js";

const MOST_SHOWN_MESSAGES = 8;

const listed = (messages) => h("div.prompt", messages.map((one) => message(one)));
const folded = (label, messages) => h("details.folded-prompt", h("summary", label), listed(messages));

// Of a long conversation, only the end is in view at first.
export function promptView(prompt) {
  if (prompt.length <= MOST_SHOWN_MESSAGES) return listed(prompt);
  const earlier = prompt.slice(0, -MOST_SHOWN_MESSAGES / 2);
  return [folded(counted(earlier.length, "earlier message"), earlier), listed(prompt.slice(earlier.length))];
}

// Nothing where the prompt is only `input`, which is shown already.
export function foldedPrompt(prompt, input, label = "Prompt") {
  if (!prompt?.length || (prompt.length === 1 && prompt[0].content === input)) return null;
  return folded(label, prompt);
}

// Older runs stored neither.
export function rewardDetails({ parts = {}, reason }) {
  const shown = Object.entries(parts).map(([name, value]) => h("div", h("dt", name), h("dd", number(value, 3))));
  if (!shown.length && !reason) return null;
  return h("div.reward-details", shown.length > 0 && h("dl.reward-parts", shown), Boolean(reason) && text(reason));
}
