// A chat with a name, whose answers show as they are written. It outlasts the name's moves and its removal.

import { fill, h, patch } from "../dom.js";
import { message } from "../messages.js";
import { button, notice, prose } from "../parts.js";
import { chatSettings } from "./settings.js";
import { extend, newAnswer, streamChoices } from "./stream.js";

// `lookUp` gives the name's deployment as it is at that moment, if it has one that is ready.
export function chatBox({ model, url }, lookUp, { me, signal }) {
  let turns = [];
  let stopping = null;
  let deployment = null;
  const isBarred = me.scope === "read";
  const settings = chatSettings(url, signal);
  const transcript = h("div.transcript", { role: "log", tabindex: 0, "aria-label": "Conversation" });
  const problem = h("div", { role: "alert" });
  const news = h("div", { role: "status" });
  const placeholder = isBarred ? "Chatting needs a key with the scope “write”." : "Write a message. Enter sends it.";
  const input = h("textarea", { rows: 2, "aria-label": "Message", placeholder, disabled: isBarred, onkeydown });
  // Send keeps its place and its meaning, so that a double click cannot stop the answer.
  const send = h("button.primary", { disabled: isBarred }, "Send");
  const stop = button("Stop", () => stopping?.abort(), { hidden: true });

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    input.form.requestSubmit();
  }

  function drawTurn(turn) {
    if (turn.isAwaited) return h("p.muted", deployment?.awake ? "Waiting for the answer…" : "Waking the model. A cold start can take minutes…");
    if (turn.isUnanswered) return message(turn, h("span", h("b.toned.warn", "not answered"), button("Send again", () => sendAgain(turn), { class: "quiet" })));
    return message(turn, turn.ending && h("b.toned.warn", turn.ending));
  }

  function drawNews() {
    if (!deployment) return notice("warn", `${model} is no longer deployed`, h("p", "The conversation stays, and can go on once the name is deployed again."));
    const earlier = turns.find((turn) => turn.checkpoint && turn.checkpoint !== deployment.checkpoint);
    return earlier && notice("", `${model} has moved to ${deployment.checkpoint}`, h("p", `Earlier answers here are those of ${earlier.checkpoint}.`));
  }

  function draw() {
    const isAtEnd = transcript.scrollTop + transcript.clientHeight > transcript.scrollHeight - 40;
    patch(transcript, turns.map(drawTurn));
    patch(news, drawNews());
    if (!stopping && document.activeElement === stop) input.focus();
    stop.hidden = !stopping;
    send.ariaDisabled = String(Boolean(stopping) || !deployment);
    transcript.ariaBusy = String(Boolean(stopping));
    if (isAtEnd) transcript.scrollTo(0, transcript.scrollHeight);
  }

  async function ask(text) {
    const question = { role: "user", content: text };
    const said = [...turns, question].filter((turn) => !turn.isUnanswered).map(({ role, content, tool_calls }) => ({ role, content, tool_calls }));
    const answer = newAnswer();
    turns.push(question, answer);
    stopping = new AbortController();
    const ended = AbortSignal.any([signal, stopping.signal]);
    fill(problem);
    draw();
    try {
      // The name may have moved since the page last looked, and its system prompt with it.
      answer.checkpoint = (await lookUp(ended))?.checkpoint;
      if (answer.checkpoint) await settings.follow(answer.checkpoint);
      for await (const choice of streamChoices({ model, ...settings.requestFor(said) }, ended)) {
        extend(answer, choice);
        draw();
      }
    } catch (error) {
      const isStopped = error.name === "AbortError";
      answer.ending = isStopped ? "stopped" : "broke off";
      if (!isStopped) fill(problem, notice("bad", answer.isAwaited ? "No answer" : "The answer broke off", h("p", prose(error.message))));
    }
    if (answer.isAwaited) takeBack(question, answer);
    stopping = null;
    draw();
  }

  // Nothing came, so the question goes back to the input. If the next is being typed there, it stays above.
  function takeBack(question, answer) {
    question.isUnanswered = Boolean(input.value);
    turns = turns.filter((turn) => turn !== answer && (turn !== question || question.isUnanswered));
    input.value ||= question.content;
  }

  function sendAgain(question) {
    if (stopping || !deployment || !input.form.reportValidity()) return;
    turns = turns.filter((turn) => turn !== question);
    ask(question.content);
  }

  function onsubmit(event) {
    event.preventDefault();
    const text = input.value;
    if (stopping || !deployment || !text.trim()) return;
    input.value = "";
    ask(text);
  }

  function clear() {
    stopping?.abort();
    turns = [];
    fill(problem);
    draw();
  }

  // Takes the name's deployment, or nothing if it has none that is ready.
  function update(current) {
    deployment = current;
    if (current) settings.follow(current.checkpoint);
    draw();
  }

  const title = h("div.row", h("h2.grows", "Chat with ", h("span.id", model)), button("Clear", clear, { class: "quiet" }));
  const conversation = h("section.card.stack", title, transcript, news, problem, h("div.row.composer", input, stop, send));
  return { element: h("form.chat", { onsubmit }, conversation, settings.element), update, focus: () => input.focus() };
}
