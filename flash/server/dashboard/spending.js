// What machines cost, in the figures that `flash usage` prints.

import { call } from "./api.js";
import { h } from "./dom.js";
import { count, counted, dollars } from "./format.js";
import { bar, tile } from "./parts.js";

export const fetchUsage = (signal) => call("/usage/current", { signal });

const hourly = (machines) => machines.reduce((sum, one) => sum + one.hourly_usd, 0);
const anHour = (usd) => [dollars(usd), h("small", " an hour")];

export function spendingTiles({ month, open_machines: machines }, { gpus_in_use: gpus, max_gpus: mostGpus }) {
  const { cost_usd: spent, serving_usd: served, budget_usd: budget } = month;
  const used = budget !== null && bar(spent, budget, "Budget", spent > 0.9 * budget && "bad");
  const notes = [budget === null ? "No budget is set" : `of a budget of ${dollars(budget)}`, served > 0 && ` · ${dollars(served)} went on serving`];
  const serving = hourly(machines.filter((one) => one.serves));
  return [
    tile("Spent this month (UTC)", dollars(spent), notes, used),
    tile("Spending now", anHour(hourly(machines)), serving ? `${dollars(serving)} of it on serving` : "On training and serving"),
    tile("Machines open", count(machines.length), mostGpus === null ? "No limit is set" : `${gpus} of ${counted(mostGpus, "GPU")}`),
  ];
}

// Nothing where serving has been free.
export function servingTiles({ month, open_machines: machines }, deployments) {
  const hosts = machines.filter((one) => one.serves);
  const unused = hourly(hosts.filter((host) => !deployments.some((one) => one.sharing && one.host === host.run)));
  const note = [`On ${counted(hosts.length, "machine")}`, unused > 0 && ` · ${dollars(unused)} of it until a machine is given back`];
  return (month.serving_usd > 0 || hourly(hosts) > 0) && [
    tile("Serving this month (UTC)", dollars(month.serving_usd), `of ${dollars(month.cost_usd)} on all machines`),
    tile("Serving now", anHour(hourly(hosts)), note),
  ];
}
