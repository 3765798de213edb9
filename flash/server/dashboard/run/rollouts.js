// Browses a step's groups, and shows one group's episodes side by side.

import { remember } from "../address.js";
import { call, runPath } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { count, counted, number } from "../format.js";
import { text } from "../messages.js";
import { badge, button, empty, isLive, prose } from "../parts.js";
import { episodeCard, hasSignal, meanReward } from "./episode.js";

const LOOK_AGAIN_MS = 5000;
const LONG_TURN = 120;

export function rolloutsTab(root, { query, signal, refresh }) {
  const whole = (value) => Math.max(Math.trunc(Number(value)) || 0, 0);
  let [step, chosen] = [whole(query.get("step")), whole(query.get("group")) || 1];
  let [shown, lookedAt, lookedFor] = [null, 0, null];
  const [tools, body] = [h("div.row.wraps"), h("div")];
  fill(root, tools, body);

  function go(to) {
    [step, chosen] = [Math.min(Math.max(whole(to), 1), shown.last_step), 1];
    remember({ step });
    refresh();
  }

  function draw(run) {
    const { last_step: last, groups } = shown;
    if (!last) return patch(body, nothingYet(run));
    const onchange = (event) => go(event.target.value);
    patch(
      tools,
      button("←", () => go(step - 1), { "aria-label": "Step before", "aria-disabled": String(step <= 1) }),
      h("label.row", "Step", h("input", { type: "number", min: 1, max: last, onchange })),
      button("→", () => go(step + 1), { "aria-label": "Next step", "aria-disabled": String(step >= last) }),
      h("span.muted.grows", `of ${count(last)}`, run.step > last && isLive(run) && ". Later ones come with the next checkpoint."),
    );
    const field = tools.querySelector("input");
    if (field.shown !== step) field.value = field.shown = step;
    if (!groups.length) return patch(body, empty("No episodes", `None were stored of step ${step}.`));
    chosen = Math.min(chosen, groups.length);
    function choose(number) {
      remember({ step, group: (chosen = number) });
      draw(run);
    }
    const entries = groups.map((group, at) => entry(group, run, at + 1 === chosen, () => choose(at + 1)));
    patch(body, h("div.browser", h("div.card.flush.groups", { role: "group", "aria-label": "Groups" }, entries), groupView(groups[chosen - 1], run)));
  }

  return async (run) => {
    const path = runPath(run.id, "/rollouts");
    const mayHaveMore = run.step > shown?.last_step && Date.now() - lookedAt > LOOK_AGAIN_MS;
    if (lookedFor === step && !mayHaveMore) return shown?.last_step === 0 && draw(run);
    const asked = step;
    let answer;
    try {
      answer = await call(path, { query: { step }, signal });
    } catch (error) {
      if (![404, 409, 422].includes(error.status)) throw error;
      [lookedFor, lookedAt] = [asked, Date.now()];
      return patch(body, empty("This step cannot be shown", prose(error.message), button("Show the latest", () => refresh((step = 0)))));
    }
    if (step !== asked) return; // The user has moved on meanwhile.
    [shown, step, lookedFor, lookedAt] = [answer, answer.step, answer.step, Date.now()];
    draw(run);
  };
}

function entry(group, run, isChosen, choose) {
  const idle = run.algorithm === "grpo" && !hasSignal(group) && " · no signal";
  const label = [h("span.clipped", group.input.slice(0, 200) || group.row), h("small", `reward ${number(meanReward(group), 3)}`, idle)];
  return button(label, choose, { "aria-pressed": String(isChosen) });
}

function groupView(group, run) {
  const idle = run.algorithm === "grpo" && !hasSignal(group) && badge("no signal: its rewards are all alike", "warn");
  const facts = `${group.row} · ${counted(group.episodes.length, "episode")}`;
  const numbered = group.episodes.map((episode, at) => ({ ...episode, number: at + 1 }));
  const bestFirst = numbered.sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  const isLong = group.episodes.some((episode) => episode.turns.some((turn) => turn.tokens > LONG_TURN));
  return h(
    "div.stack",
    h("section.card", h("div.row.wraps", h("h2", "Input"), h("span.muted.grows", facts), idle), text(group.input)),
    h("div.episodes", { class: isLong && "long" }, bestFirst.map((episode) => episodeCard(episode, group, run.algorithm))),
  );
}

function nothingYet({ algorithm, spec, ended_at: ended }) {
  if (!["grpo", "opd"].includes(algorithm)) return empty("No rollouts", "Only GRPO and OPD sample episodes.");
  if (ended) return empty("No rollouts", "Episodes are stored with each checkpoint, and this run has saved none.");
  const first = spec.train.save_at_steps?.[0] ?? spec.train.save_every;
  return empty("No rollouts yet", `Episodes are stored with each checkpoint. The first comes at step ${first}, or at the end if that is sooner.`);
}
