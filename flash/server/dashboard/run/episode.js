// One episode of a group, turn by turn.

import { h } from "../dom.js";
import { counted, number, signed } from "../format.js";
import { message } from "../messages.js";
import { badge } from "../parts.js";
import { foldedPrompt, rewardDetails } from "./reward.js";

// Of "reward" or "kl", over the episodes that have it.
export function meanOf(group, field) {
  const values = group.episodes.map((episode) => episode[field]).filter((value) => value !== null);
  if (new Set(values).size < 2) return values[0] ?? null; // The mean of equal numbers can differ from them.
  return values.reduce((sum, value) => sum + value) / values.length;
}

// Older runs did not store theirs.
function advantagesOf(episode, group) {
  return episode.advantages ?? (episode.reward === null ? [] : [episode.reward - meanOf(group, "reward")]);
}

const toned = (advantage) => h("b.toned", { class: advantage > 0 ? "good" : advantage < 0 && "bad" }, signed(advantage, 3));

export function episodeCard(episode, group, objective) {
  const advantages = objective === "reward" ? advantagesOf(episode, group) : [];
  const isByTurn = new Set(advantages).size > 1;
  let turn = -1;
  function note() {
    const [played, reward] = [episode.turns[++turn], episode.turn_rewards?.[turn]];
    return h(
      "span.turn-notes",
      played?.cut_off && h("b.toned.warn", objective === "kl" ? "cut off, so not distilled" : "cut off"),
      reward !== undefined && h("span", `reward ${number(reward, 3)}`),
      isByTurn && turn in advantages && h("span", "advantage ", toned(advantages[turn])),
      played && h("span", counted(played.tokens, "token")),
    );
  }
  return h(
    "article.card.flush.episode",
    { "aria-label": `Episode ${episode.number}` },
    h(
      "header.row",
      h("span.muted.grows", `#${episode.number}`),
      (episode.reward !== null || episode.kl === null) && h("span", "reward ", h("b", number(episode.reward, 3))),
      advantages.length > 0 && !isByTurn && h("span", "advantage ", toned(advantages[0])),
      episode.kl !== null && h("span", "KL ", h("b", number(episode.kl, 3))),
    ),
    foldedPrompt(episode.prompt, null, "Its own prompt"),
    episode.messages.map((one) => message(one, one.role === "assistant" && note(), { foldsReasoning: false })),
    episode.out_of_room && h("div.message", badge("ended: the context was full", "warn")),
    rewardDetails(episode),
    episode.error && h("div.message.text.toned.bad", `${episode.reward === null ? "Unscored" : "Crashed the scorer"}: ${episode.error}`),
  );
}
