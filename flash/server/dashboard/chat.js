// A chat with a deployment, whose answers show as they are written.

import { ApiError, call, lines, request, runPath } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { message } from "./messages.js";
import { button, command, notice, prose } from "./parts.js";

// `current` gives the deployment as it is now.
export function chatBox({ model, url, checkpoint }, current, { me, signal }) {
  let [history, stopping] = [[], null];
  const isBarred = me.scope === "read";
  const [transcript, problem] = [h("div.transcript", { role: "log", tabindex: 0, "aria-label": "Conversation" }), h("div", { role: "alert" })];
  const placeholder = isBarred ? "Chatting needs a key with the scope “write”." : "Write a message. Enter sends it.";
  const input = h("textarea", { rows: 2, "aria-label": "Message", placeholder, disabled: isBarred, onkeydown });
  const send = h("button.primary", { disabled: isBarred }, "Send");
  const system = h("textarea", { rows: 4, placeholder: "As in training, if it had one" });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true });
  const most = h("input", { type: "number", min: 1, value: 512, required: true });
  // Without the system prompt that it was trained with, a model may seem to have learnt nothing.
  const prefill = ({ spec }) => (system.value ||= spec.environment.system ?? "");
  call(runPath(checkpoint.split("/")[0]), { signal }).then(prefill, () => {});

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!stopping) input.form.requestSubmit();
  }

  function draw() {
    const isAtEnd = transcript.scrollTop + transcript.clientHeight > transcript.scrollHeight - 40;
    const waiting = () => h("p.muted", current()?.awake ? "Waiting for the answer…" : "Waking the model. This can take minutes…");
    const shown = (one) => (one.isAwaited ? waiting() : message(one, one.ending && h("b.toned.warn", one.ending)));
    patch(transcript, history.map(shown));
    send.textContent = stopping ? "Stop" : "Send";
    transcript.ariaBusy = String(Boolean(stopping));
    if (isAtEnd) transcript.scrollTo(0, transcript.scrollHeight);
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (stopping) return stopping.abort();
    const question = input.value;
    if (!question.trim()) return;
    const [turns, answer] = [history, { role: "assistant", content: "", reasoning_content: "", tool_calls: [], isAwaited: true }];
    turns.push({ role: "user", content: question });
    const said = turns.map(({ role, content }) => ({ role, content }));
    const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...said] : said;
    const body = { model, messages, temperature: temperature.valueAsNumber, max_tokens: most.valueAsNumber, stream: true };
    turns.push(answer);
    [input.value, stopping] = ["", new AbortController()];
    fill(problem);
    draw();
    try {
      for await (const choice of stream(body, AbortSignal.any([signal, stopping.signal]))) draw(extend(answer, choice));
    } catch (error) {
      answer.ending = "stopped";
      if (error.name !== "AbortError") fill(problem, notice("bad", "No answer", h("p", prose(error.message))));
    }
    if (answer.isAwaited) {
      turns.splice(-2); // Nothing came, so the question goes back to where it can be sent again.
      input.value ||= question;
    }
    stopping = null;
    draw();
  }

  function clear() {
    stopping?.abort();
    fill(problem);
    draw((history = []));
  }

  const field = (label, control) => h("label.field", label, control);
  const settings = [field("System prompt", system), field("Temperature", temperature), field("Most tokens", most)];
  return h(
    "form.chat",
    { onsubmit },
    h(
      "section.card.stack",
      h("div.row", h("h2.grows", "Chat with ", h("span.id", model)), button("Clear", clear, { class: "quiet" })),
      transcript,
      problem,
      h("div.row.composer", input, send),
    ),
    h("section.card.stack", settings, h("div.field", "Base URL for a client", command(url))),
  );
}

async function* stream(body, signal) {
  for await (const line of lines(await request("/serve/chat/completions", { body, signal }))) {
    if (!line.startsWith("data:")) continue;
    if (line.slice(5).trim() === "[DONE]") return;
    const { error, choices } = JSON.parse(line.slice(5));
    if (error) throw new ApiError(500, error.message);
    yield* choices;
  }
  throw new ApiError(0, "the answer broke off");
}

function extend(answer, { delta, finish_reason: finish }) {
  answer.content += delta.content ?? "";
  answer.reasoning_content += delta.reasoning_content ?? "";
  answer.tool_calls.push(...(delta.tool_calls ?? []));
  answer.isAwaited = !finish && !answer.content && !answer.reasoning_content;
  answer.ending = finish === "length" && "cut off";
}
