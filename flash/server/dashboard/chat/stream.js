// Reads a chat completion as it is written.

import { ApiError, lines, request } from "../api.js";

export async function* streamChoices(body, signal) {
  for await (const line of lines(await request("/serve/chat/completions", { body: { ...body, stream: true }, signal }))) {
    if (!line.startsWith("data:")) continue;
    if (line.slice(5).trim() === "[DONE]") return;
    const { error, choices } = JSON.parse(line.slice(5));
    if (error) throw new ApiError(500, error.message);
    yield* choices;
  }
  throw new ApiError(0, "the answer broke off");
}

export const newAnswer = () => ({ role: "assistant", content: "", reasoning_content: "", tool_calls: [], isAwaited: true });

export function extend(answer, { delta, finish_reason: finish }) {
  answer.content += delta.content ?? "";
  answer.reasoning_content += delta.reasoning_content ?? "";
  answer.tool_calls.push(...(delta.tool_calls ?? []));
  answer.isAwaited = !finish && !answer.content && !answer.reasoning_content;
  answer.ending = finish === "length" && "cut off";
}
