// The banner that says when the server is away, or keeps the page waiting.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

const LATE_MS = 5000;

let failure = null;
let lateAnswers = 0;
let shown = null;

export function restartAdvice({ status }) {
  const isNearby = location.protocol === "http:" && ["127.0.0.1", "localhost"].includes(location.hostname);
  return status === 0 && isNearby && [" If it is the one on this machine, ", h("code", "flash dashboard"), " starts it again."];
}

// With null, the outage is over.
export function showOutage(error) {
  failure = error;
  draw();
}

// Gives what `answer` gives, and shows the banner for as long as that is late.
export async function awaited(answer) {
  let isLate = false;
  const timer = setTimeout(() => {
    isLate = true;
    lateAnswers += 1;
    draw();
  }, LATE_MS);
  try {
    return await answer;
  } finally {
    clearTimeout(timer);
    if (isLate) lateAnswers -= 1;
    setTimeout(draw); // Once the caller has said whether it failed.
  }
}

function draw() {
  const late = lateAnswers ? "the server is slow to answer, so what you see may be out of date" : null;
  const message = failure?.message ?? late;
  if (message === shown) return; // A screen reader would read it out at each try.
  shown = message;
  fill(document.getElementById("outage"), message && h("p", sentence(message), failure && restartAdvice(failure), " This page keeps trying."));
}
