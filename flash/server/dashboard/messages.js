// Chat messages, with their reasoning and tool calls.

import { h } from "./dom.js";

export const text = (value) => (value ? h("div.text", String(value)) : h("div.text.muted", "(empty)"));

export function message({ role, content, reasoning_content: reasoning, tool_calls: calls }, note, { foldsReasoning = true } = {}) {
  return h(
    "div.message",
    { "data-role": role },
    h("div.speaker", h("span", String(role)), note),
    Boolean(reasoning) && thought(reasoning, foldsReasoning),
    (content || !calls?.length) && text(content),
    calls?.map(toolCall),
  );
}

function thought(reasoning, isFolded) {
  if (isFolded) return h("details", h("summary", "Reasoning"), text(reasoning));
  return h("div.reasoning", h("small", "Reasoning"), text(reasoning));
}

function toolCall({ function: { name, arguments: given } }) {
  return h("div.text.call", h("b", String(name)), `(${typeof given === "string" ? given : JSON.stringify(given)})`);
}
