// A run's headline figures.

import { h } from "../dom.js";
import { capital, count, counted, dollars, duration, machine, NONE, number, runTime, signed } from "../format.js";
import { direction } from "../held-out.js";
import { describe, headline } from "../metrics.js";
import { bar, runAddress, runLink, tile, toneOf } from "../parts.js";
import { caveatList, verdictTone } from "../verdicts.js";

export const trains = (run) => ["training", "sweep"].includes(run.kind);

export const figures = (run) => [trains(run) && [progress(run), result(run)], run.trial_of ? sweepOf(run) : [time(run), cost(run)]];

const sweepOf = (run) => tile("A trial of", runLink(run.trial_of), "That sweep has the machine, the time and the cost");

export function bestCheckpoint({ id, verdict, best: { step, metric, score, start, cases } }) {
  const scores = `${metric} (${direction(metric)}) ${start === null ? "is" : `went from ${number(start)} to`} ${number(score)} on ${counted(cases, "case")} apart from the verdict's.`;
  const choice = h("p.muted", "The best checkpoint, ", h("code", `${id}/best`), `, is that of step ${count(step)}: ${scores}`);
  return [choice, verdict?.best && bestVerdict(id, verdict.best)];
}

function bestVerdict(id, verdict) {
  const change = `Its held-out ${verdict.metric} went from ${number(verdict.before, 3)} to ${number(verdict.after, 3)}. `;
  return [h("p.muted", change, outcome(verdict, `${runAddress(id, "verdict")}?checkpoint=best`), "."), caveatList(verdict, verdict.suites)];
}

function outcome(verdict, href) {
  const link = h("a.toned", { href, class: verdictTone(verdict) }, capital(verdict.label));
  return [link, `: a gain of ${signed(verdict.low, 2)} to ${signed(verdict.high, 2)}, on ${counted(verdict.cases, "case")}`];
}

function progress({ step, steps, state, ended_at: ended, progress: now, attempts }) {
  const within = now?.total > 0 && now.phase !== "training" ? `, ${count(now.done)} of ${count(now.total)}` : "";
  const phase = now && !ended ? capital(now.phase) + within + (now.detail && `: ${now.detail}`) : capital(state);
  const note = attempts.length > 1 ? `${phase} · ${counted(attempts.length, "attempt")}` : phase;
  const value = steps ? [count(step), h("small", ` of ${count(steps)}`)] : NONE;
  return tile("Steps", value, note, bar(step, steps, "Steps", toneOf(state)));
}

function result(run) {
  const { verdict } = run;
  if (!verdict) {
    const name = headline(run) ?? "loss";
    return tile(describe(name).title, number(run.latest_metrics?.[name]), run.step ? "In the latest step" : "No step yet");
  }
  const change = `${number(verdict.before, 3)} → ${number(verdict.after, 3)}`;
  return tile(`Held-out ${verdict.metric}`, change, outcome(verdict, runAddress(run.sweep?.best ?? run.id, "verdict")));
}

function time(run) {
  const [first, last] = [run.attempts[0], run.attempts.at(-1)];
  const left = run.state === "running" && (run.steps - run.step) * run.latest_metrics?.seconds;
  const notes = [
    last && `${machine(last)}, ${last.provider}`,
    left > 0 ? `About ${duration(left)} left` : first?.quoted_seconds && `Quoted ${duration(first.quoted_seconds)}`,
  ];
  return tile("Time", runTime(run), last ? notes.filter(Boolean).map((note) => h("div", note)) : "No machine yet");
}

// The first attempt's quote is for the whole run. It covers machines, so a teacher's or a judge's fee is named apart.
function cost(run) {
  const { cost_usd: total, teacher_usd: teacher, judge_usd: judge, attempts, caps } = run;
  const [quote, cap, spent] = [attempts[0]?.quoted_usd, caps.max_cost_usd, total - teacher - judge];
  const isFree = attempts.length > 0 && attempts.every((attempt) => !attempt.hourly_usd);
  const rate = attempts.find((attempt) => attempt.state !== "ended")?.hourly_usd;
  const notes = [
    rate && `${dollars(rate)} an hour`,
    quote ? `${Math.round((100 * spent) / quote)}% of the ${dollars(quote)} quote` : isFree ? "Your own machine is free" : "no quote",
    teacher && `${dollars(teacher)} for ${trains(run) ? "the teacher" : "APIs"}`,
    judge && `${dollars(judge)} for the judge`,
    cap && `capped at ${dollars(cap)}${caps.cost_is_default ? " by default" : ""}`,
  ];
  const against = quote > 0 && bar(spent, quote, "Cost against the quote", spent > quote && "warn");
  return tile("Cost", dollars(total), capital(notes.filter(Boolean).join(" · ")), against);
}
