// Keeps a page current, also through an outage of the server.

import { showOutage } from "./outage.js";

export const RETRY_SECONDS = 3;

// Awaits `refresh` once, and then repeats it after as many seconds as it returns.
// Returns a way to repeat it now, whose promise is kept when that has been tried.
export async function live({ signal, fail }, refresh) {
  let seconds = await refresh();
  let wake = () => {};
  const asking = [];
  document.addEventListener("visibilitychange", () => wake(), { signal });
  signal.addEventListener("abort", () => showOutage(null));

  (async () => {
    while (true) {
      if (!asking.length) await new Promise((done) => setTimeout((wake = done), 1000 * seconds));
      if (signal.aborted) return;
      const served = asking.splice(0);
      if (document.hidden && !served.length) continue;
      try {
        seconds = await refresh();
        showOutage(null);
      } catch (error) {
        if (!error.isPassing) return fail(error);
        seconds = RETRY_SECONDS;
        showOutage(error);
      }
      served.forEach((done) => done());
    }
  })();

  return () =>
    new Promise((done) => {
      asking.push(done);
      wake();
    });
}
