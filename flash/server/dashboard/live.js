// Keeps a page current, and tells the user while the plane is away.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

const RETRY_SECONDS = 3;

// Awaits `refresh` once, and then repeats it after as many seconds as it returns. Returns a way to repeat it now.
export async function live({ signal, fail }, refresh) {
  let seconds = await refresh();
  let wake = () => {};
  let isAsked = false;
  document.addEventListener("visibilitychange", () => wake(), { signal });
  signal.addEventListener("abort", () => showOutage(null));

  (async () => {
    while (true) {
      if (!isAsked) await new Promise((done) => setTimeout((wake = done), 1000 * seconds));
      if (signal.aborted) return;
      isAsked = false;
      if (document.hidden) continue;
      try {
        seconds = await refresh();
        showOutage(null);
      } catch (error) {
        if (!error.isPassing) return fail(error);
        seconds = RETRY_SECONDS;
        showOutage(error);
      }
    }
  })();

  return () => {
    isAsked = true;
    wake();
  };
}

export function restartAdvice({ status }) {
  return status === 0 && [" If it is the one on this machine, ", h("code", "flash dashboard"), " starts it again."];
}

function showOutage(error) {
  const outage = document.getElementById("outage");
  if (Boolean(error) === outage.hasChildNodes()) return; // A screen reader would read it out at each try.
  fill(outage, error && h("p", sentence(error.message), restartAdvice(error), " This page keeps trying."));
}
