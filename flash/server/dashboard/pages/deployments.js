// What is deployed, what it costs, and a chat with one of them.

import { remember, setTitle } from "../address.js";
import { call } from "../api.js";
import { chatBox } from "../chat/box.js";
import { fill, h, patch } from "../dom.js";
import { ago, capital, count, dollars, NONE, shortModel } from "../format.js";
import { live } from "../live.js";
import { badge, button, command, empty, notice, runAddress, table } from "../parts.js";
import { fetchUsage, servingTiles } from "../spending.js";

const COLUMNS = [["Name", "breaks"], ["State", "breaks"], "Checkpoint", ["Requests", "figure"], ["Tokens in, out", "figure"], ["Cost", "figure"], ["", "figure"]];

export async function deploymentsPage(root, context) {
  setTitle("Deployments");
  const { signal } = context;
  const tiles = h("div.tiles");
  const listing = h("div.stack");
  const absence = h("div", { role: "status" });
  const talk = h("div");
  const boxes = new Map();
  let chosen = context.query.get("chat");
  let deployed = [];
  fill(root, h("h1", "Deployments"), tiles, listing, absence, talk);

  const readyAs = (model) => deployed.find((one) => one.model === model && one.state === "ready");

  async function fetchDeployed(until) {
    deployed = await call("/deployments", { signal: until });
    draw();
  }

  function choose(model) {
    chosen = model;
    remember({ chat: chosen });
    draw();
    boxes.get(chosen)?.focus();
  }

  function openBox(deployment) {
    async function lookUp(until) {
      await fetchDeployed(until);
      return readyAs(deployment.model);
    }
    boxes.set(deployment.model, chatBox(deployment, lookUp, context));
  }

  // A name that has been undeployed keeps its conversation, so it needs a way back to it.
  function formerChats() {
    const former = [...boxes.keys()].filter((model) => model !== chosen && !readyAs(model));
    return former.length > 0 && h("div.row.wraps", h("span.muted", "Chats with names that are gone:"), former.map((model) => button(model, () => choose(model))));
  }

  function draw() {
    chosen ||= deployed.find((one) => one.state === "ready")?.model;
    const open = readyAs(chosen);
    const chat = (one) => one.state === "ready" && button("Chat", () => choose(one.model), { "aria-pressed": String(one === open) });
    const advice = "Deploy a run's adapter to chat with it here, and to call it with the OpenAI or Anthropic client.";
    const rows = deployed.map((one) => [...cells(one), chat(one)]);
    const list = rows.length ? h("div.card.flush.deployed", table("Deployments", COLUMNS, rows)) : empty("Nothing is deployed", advice, command("flash models deploy RUN"));
    patch(listing, list, formerChats());

    if (open && !boxes.has(chosen)) openBox(open);
    const box = boxes.get(chosen);
    box?.update(open);
    if (talk.firstChild !== box?.element) fill(talk, box?.element);
    const state = deployed.some((one) => one.model === chosen) ? "is not ready" : "is not deployed";
    patch(absence, chosen && !box ? notice("warn", `${chosen} ${state}`, h("p", "Its chat opens here once it is.")) : null);
  }

  await live(context, async () => {
    const [usage] = await Promise.all([fetchUsage(signal), fetchDeployed(signal)]);
    patch(tiles, servingTiles(usage, deployed));
    return 2;
  });
}

function cells(one) {
  return [
    h("b.id", one.model),
    [badge(one.status), !one.awake && one.message && h("small", capital(one.message))],
    [h("a.id", { href: runAddress(one.checkpoint.split("/")[0]) }, one.checkpoint), h("small.clipped", shortModel(one.base))],
    [count(one.requests), one.requests > 0 && h("small", ago(one.used_at))],
    `${count(one.prompt_tokens)}, ${count(one.completion_tokens)}`,
    cost(one),
  ];
}

function cost({ host, hourly_usd: whole, hourly_share_usd: share, sharing }) {
  if (!host) return NONE;
  const shared = whole > 0 && sharing > 1 && `1 of ${sharing} on a ${dollars(whole)} machine · `;
  return [whole ? `${dollars(share)} an hour` : NONE, h("small", shared, h("a", { href: runAddress(host, "log") }, "Log"))];
}
