// What is deployed, and a chat with one of them.

import { remember, setTitle } from "../address.js";
import { call } from "../api.js";
import { chatBox } from "../chat.js";
import { fill, h, patch } from "../dom.js";
import { ago, count, dollars, NONE, shortModel } from "../format.js";
import { live } from "../live.js";
import { badge, button, command, empty, runAddress, table } from "../parts.js";

const COLUMNS = ["Name", ["State", "breaks"], "Checkpoint", ["Requests", "figure"], ["Tokens in, out", "figure"], ["Machine", "figure"], ["", "figure"]];

export async function deploymentsPage(root, context) {
  setTitle("Deployments");
  const [listing, talk, boxes] = [h("div.stack"), h("div"), new Map()];
  let [chosen, deployed] = [context.query.get("chat"), []];
  fill(root, h("h1", "Deployments"), listing, talk);

  function choose(model) {
    remember({ chat: (chosen = model) });
    draw();
    talk.querySelector("textarea").focus();
  }

  function draw() {
    const ready = deployed.filter((one) => one.state === "ready");
    const open = ready.find((one) => one.model === chosen) ?? ready[0];
    chosen = open?.model ?? chosen;
    const chat = (one) => one.state === "ready" && button("Chat", () => choose(one.model), { "aria-pressed": String(one === open) });
    const advice = "Deploy a run's adapter to chat with it here, and to call it with the OpenAI or Anthropic client.";
    if (!deployed.length) patch(listing, empty("Nothing is deployed", advice, command("flash models deploy RUN")));
    else patch(listing, h("div.card.flush.deployed", table("Deployments", COLUMNS, deployed.map((one) => [...cells(one), chat(one)]))));
    if (open && !boxes.has(chosen)) boxes.set(chosen, chatBox(open, () => deployed.find((one) => one.model === open.model), context));
    const box = open && boxes.get(chosen);
    if (talk.firstChild !== box) fill(talk, box);
  }

  await live(context, async () => {
    deployed = await call("/deployments", { signal: context.signal });
    draw();
    return 2;
  });
}

function cells(one) {
  const state = one.state === "ready" ? (one.awake ? "awake" : "asleep") : one.state;
  const rate = one.hourly_usd ? `${dollars(one.hourly_usd)} an hour` : "Log";
  return [
    h("b.id", one.model),
    [badge(state), h("small", one.awake ? null : one.message ?? (state === "asleep" && "It wakes on a request"))],
    [h("a.id", { href: runAddress(one.checkpoint.split("/")[0]) }, one.checkpoint), h("small.clipped", shortModel(one.base))],
    [count(one.requests), one.requests > 0 && h("small", ago(one.used_at))],
    `${count(one.prompt_tokens)}, ${count(one.completion_tokens)}`,
    one.host ? h("a", { href: runAddress(one.host, "log") }, rate) : NONE,
  ];
}
