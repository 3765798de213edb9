// An evaluation's models side by side, and the paired difference of each two.

import { h } from "../dom.js";
import { count, counted, dollars, NONE, number, sentence, signed } from "../format.js";
import { direction } from "../held-out.js";
import { badge, card, table } from "../parts.js";
import { caveatList, verdictTone } from "../verdicts.js";

const figure = (heading) => [heading, "figure"];
const MODELS = [["Model", "id breaks"], ...["Score", "95% interval", "Unscored", "Cut off", "Latency", "Cost"].map(figure)];
const PAIRS = [["Model", "id breaks"], ["Against", "id breaks"], figure("Gain"), figure("95% interval"), "Result"];

export const evaluationCards = (evaluation) => [evaluation, ...evaluation.suites].map((one) => scores(one, one === evaluation));

function scores({ metric, cases, models, pairs, caveats }, withCosts) {
  const columns = withCosts ? MODELS : MODELS.slice(0, -2);
  const model = (one) => [
    [one.model, one.source !== one.model && h("small", one.source)],
    number(one.score),
    `${number(one.low, 3)} to ${number(one.high, 3)}`,
    count(one.unscored),
    count(one.cut_off),
    one.latency_seconds === null ? NONE : `${number(one.latency_seconds, 2)} s`,
    one.cost_usd === null ? "unknown" : dollars(one.cost_usd),
  ];
  const pair = (one) => [
    one.b,
    one.a,
    signed(one.gain, 3),
    `${signed(one.low, 3)} to ${signed(one.high, 3)}`,
    [badge(one.label, verdictTone(one)), caveatList(one)],
  ];
  return card(
    `Held-out ${metric} (${direction(metric)}), on ${counted(cases, "case")}`,
    h(
      "div.stack",
      table("Models", columns, models.map((one) => model(one).slice(0, columns.length))),
      pairs.length > 0 && table("Pairs", PAIRS, pairs.map(pair)),
      caveats.length > 0 && h("ul.caveats", caveats.map((text) => h("li", sentence(text)))),
    ),
  );
}
