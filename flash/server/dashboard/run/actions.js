// Cancels and resumes a run: one at a time, through an outage, and with the cause of a refusal.

import { call, runPath } from "../api.js";
import { fill, h } from "../dom.js";
import { RETRY_SECONDS } from "../live.js";
import { button, confirm, notice, prose } from "../parts.js";

const CANCEL = { path: "/cancel", done: "cancelled", isReached: (run) => run.state === "cancelled" };
const RESUME = { path: "/resume", done: "resumed", isReached: (run) => !run.ended_at };

export function runActions(id, { me, signal, refresh }) {
  const element = h("div", { role: "alert" });
  const mayAct = me.scope !== "read";
  let isBusy = false;
  let wanted = null;

  async function send(action) {
    while (wanted === action && !signal.aborted) {
      try {
        await call(runPath(id, action.path), { method: "POST" });
        return fill(element);
      } catch (error) {
        if (wanted !== action) return;
        if (!error.isPassing) return fill(element, notice("bad", `The run was not ${action.done}`, h("p", prose(error.message))));
        fill(element, notice("warn", `The run is not ${action.done} yet`, h("p", prose(error.message), " This page keeps trying while it is open.")));
      }
      await new Promise((done) => setTimeout(done, 1000 * RETRY_SECONDS));
    }
  }

  async function act(action, isConfirmed = () => true) {
    if (isBusy) return;
    isBusy = true;
    if (await isConfirmed()) {
      wanted = action;
      await send(action);
    }
    // Until the page shows the new state, a second click would meet the old button.
    await refresh();
    isBusy = false;
  }

  function cancelButton(run) {
    return mayAct && !run.ended_at && !run.trial_of && button("Cancel run", () => act(CANCEL, () => confirm(`Cancel ${id}?`, effectOfCancelling(run), "Cancel the run")));
  }

  const resumeButton = (run) => mayAct && Boolean(run.recovery?.resume) && button("Resume", () => act(RESUME), { class: "primary" });

  // An answer may have been lost, or someone else may have done the same. Nothing is left to say then.
  function see(run) {
    if (!wanted?.isReached(run)) return;
    wanted = null;
    fill(element);
  }

  return { element, cancelButton, resumeButton, see };
}

function effectOfCancelling({ kind, step }) {
  if (kind === "serving") return "Its deployments scale to zero, and the next request to one of them starts another machine.";
  return step ? "It saves the step that it is on, and can be resumed." : "It has taken no step yet. It can be resumed later.";
}
