// One episode of a group, turn by turn.

import { h } from "../dom.js";
import { counted, number, signed } from "../format.js";
import { message } from "../messages.js";
import { badge } from "../parts.js";

const rewards = (group) => group.episodes.map((episode) => episode.reward).filter((reward) => reward !== null);

export function meanReward(group) {
  const scored = rewards(group);
  if (new Set(scored).size < 2) return scored[0] ?? null; // The mean of equal numbers can differ from them.
  return scored.reduce((sum, reward) => sum + reward) / scored.length;
}

// Older runs did not store theirs.
function advantagesOf(episode, group) {
  return episode.advantages ?? (episode.reward === null ? [] : [episode.reward - meanReward(group)]);
}

export const hasSignal = (group) => group.episodes.some((episode) => advantagesOf(episode, group).some(Boolean));

const toned = (advantage) => h("b.toned", { class: advantage > 0 ? "good" : advantage < 0 && "bad" }, signed(advantage, 3));

export function episodeCard(episode, group, algorithm) {
  const advantages = algorithm === "grpo" ? advantagesOf(episode, group) : [];
  const isByTurn = new Set(advantages).size > 1;
  let turn = -1;
  function note() {
    const [played, reward] = [episode.turns[++turn], episode.turn_rewards?.[turn]];
    return h(
      "span",
      played?.cut_off && [h("b.toned.warn", "cut off"), " · "],
      reward !== undefined && `reward ${number(reward, 3)} · `,
      isByTurn && turn in advantages && [toned(advantages[turn]), " · "],
      played && counted(played.tokens, "token"),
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
    episode.messages.map((one) => message(one, one.role === "assistant" && note())),
    episode.out_of_room && h("div.message", badge("ended: the context was full", "warn")),
    episode.error && h("div.message.text.toned.bad", `${episode.reward === null ? "Unscored" : "Crashed the scorer"}: ${episode.error}`),
  );
}
