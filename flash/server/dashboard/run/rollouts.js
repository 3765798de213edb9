// Browses a step's groups, and shows one group's episodes side by side.

import { remember } from "../address.js";
import { call, runPath } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { count, counted, number } from "../format.js";
import { message, text } from "../messages.js";
import { button, empty, isLive, notice, prose } from "../parts.js";
import { episodeCard, meanOf } from "./episode.js";
import { promptView } from "./reward.js";

const LOOK_AGAIN_MS = 5000;
const LONG_TURN = 120;

export function rolloutsTab(root, { query, signal, refresh }) {
  const whole = (value) => Math.max(Math.trunc(Number(value)) || 0, 0);
  let [step, chosen] = [whole(query.get("step")), whole(query.get("group")) || 1];
  let [shown, lookedAt, lookedFor] = [null, 0, null];
  let refusal = null;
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

  function showLatest() {
    step = 0;
    remember({});
    refresh();
  }

  function drawRefusal(run, error) {
    const latest = button("Show the latest", showLatest);
    const mayCome = isLive(run) && !(run.steps && step > run.steps);
    patch(tools);
    if (error.status === 404 && mayCome) patch(body, empty(`Step ${count(step)} is not stored yet`, "It shows here once a checkpoint holds it.", latest));
    else patch(body, empty("This step cannot be shown", prose(error.message), latest));
  }

  return async (run) => {
    const mayHaveMore = refusal?.status === 404 || run.step > shown?.last_step;
    const isDue = lookedFor !== step || (mayHaveMore && Date.now() - lookedAt > LOOK_AGAIN_MS);
    if (isDue) {
      const asked = step;
      let answer = null;
      let failure = null;
      try {
        answer = await call(runPath(run.id, "/rollouts"), { query: { step }, signal });
      } catch (error) {
        if (![404, 409, 422].includes(error.status)) throw error;
        failure = error;
      }
      if (step !== asked) return; // The user has moved on meanwhile.
      shown = answer;
      refusal = failure;
      step = answer?.step || step; // While none is stored, the step that was asked for is still awaited.
      lookedFor = step;
      lookedAt = Date.now();
    }
    if (refusal) drawRefusal(run, refusal);
    else if (isDue || !shown.last_step) draw(run);
  };
}

function entry(group, run, isChosen, choose) {
  const reward = meanOf(group, "reward");
  const isDistilled = run.objective === "kl";
  const facts = [
    isDistilled && `KL ${number(meanOf(group, "kl"), 3)}`,
    (reward !== null || !isDistilled) && `reward ${number(reward, 3)}`,
    group.no_signal && "no signal",
  ];
  const label = [h("span.clipped", group.input.slice(0, 200) || group.row), h("small", facts.filter(Boolean).join(" · "))];
  return button(label, choose, { "aria-pressed": String(isChosen) });
}

// OPD learns from the teacher alone, so its best episode is the closest to that.
function bestFirst(episodes, objective) {
  const merit = ({ reward, kl }) => (objective === "kl" ? -(kl ?? Infinity) : (reward ?? -Infinity));
  const numbered = episodes.map((episode, at) => ({ ...episode, number: at + 1 }));
  return numbered.sort((a, b) => merit(b) - merit(a) || Boolean(a.error) - Boolean(b.error));
}

function groupView(group, { objective }) {
  const order = objective === "kl" ? "lowest KL first" : "highest reward first";
  const facts = `${group.row} · ${counted(group.episodes.length, "episode")}, ${order}`;
  const isLong = group.episodes.some((episode) => episode.turns.some((turn) => turn.tokens > LONG_TURN));
  const hasPrompt = group.prompt?.length > 0;
  return h(
    "div.stack",
    h(
      "section.card.asked",
      h("div.row.wraps", h("h2", hasPrompt ? "Prompt" : "Input"), h("span.muted.grows", facts)),
      hasPrompt ? promptView(group.prompt) : text(group.input),
      group.expected !== null && h("div.prompt.expected", message({ role: "expected", content: group.expected })),
    ),
    group.no_signal && notice("warn", `No signal: ${group.no_signal}`),
    h("div.episodes", { class: isLong && "long" }, bestFirst(group.episodes, objective).map((episode) => episodeCard(episode, group, objective))),
  );
}

function nothingYet({ objective, spec, ended_at: ended }) {
  if (!["reward", "kl"].includes(objective)) return empty("No rollouts", "Only GRPO and OPD sample episodes.");
  if (ended) return empty("No rollouts", "Episodes are stored with each checkpoint, and this run has saved none.");
  const first = spec.train.save_at_steps?.[0] ?? spec.train.save_every;
  return empty("No rollouts yet", `Episodes are stored with each checkpoint. The first comes at step ${first}, or at the end if that is sooner.`);
}
