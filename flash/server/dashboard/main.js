// Shows the page that the address names. The one before stays until the new one has its data.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { RETRY_SECONDS } from "./live.js";
import { comparePage } from "./pages/compare.js";
import { deploymentsPage } from "./pages/deployments.js";
import { failure, unknownPage } from "./pages/failure.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { refusedLink, signIn } from "./pages/sign-in.js";
import { leavePlace, returnToPlace } from "./place.js";
import { findKey, forget, keep, key, takeKeyFromAddress } from "./session.js";
import { showTop } from "./top.js";

const ROUTES = [
  [/^\/?$/, runsPage, "runs"],
  [/^\/runs\/([\w-]+)(?:\/(\w+))?$/, runPage, "runs"],
  [/^\/compare$/, comparePage, "runs"],
  [/^\/deployments$/, deploymentsPage, "deployments"],
];

const main = document.getElementById("page");
let me = null;
// What pages keep between visits, for as long as the key is the same.
let memory = {};
// A key from a link or the form. It replaces the tab's own only once the server has accepted it.
let offered = null;
let leaving = new AbortController();

// Returns whether a key was offered and refused.
async function tryOfferedKey(signal) {
  if (!offered) return false;
  try {
    me = await call("/me", { key: offered.key, signal });
  } catch (error) {
    if (error.status !== 401) throw error;
    offered = null;
    return true;
  }
  if (offered.key !== key()) memory = {};
  keep(offered.key, offered.isLasting);
  offered = null;
  return false;
}

function offer(given, isLasting) {
  offered = { key: given, isLasting, isTyped: true };
  navigate();
}

// `shownFailure` is the message that is on the page already, when this is another try.
async function navigate(shownFailure) {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  leavePlace();
  const linked = takeKeyFromAddress();
  if (linked !== null) offered = { key: linked };
  const isTyped = offered?.isTyped;
  const [path, query] = location.hash.slice(1).split("?");
  const [pattern, page, section] = ROUTES.find(([one]) => one.test(path)) ?? [/^/, unknownPage];
  let wasRefused = false;

  function show(content) {
    if (signal.aborted) return;
    const isFirst = !main.querySelector("div");
    const focused = document.activeElement.id;
    showTop(me, section);
    fill(main, wasRefused && me && refusedLink(me), content);
    main.ariaBusy = "false";
    const kept = content.querySelector(`[autofocus], [id="${CSS.escape(focused)}"]`);
    if (kept || !isFirst) (kept ?? main).focus({ preventScroll: true });
    if (!returnToPlace() && !kept) scrollTo(0, 0);
  }

  function fail(error) {
    if (signal.aborted) return;
    if (error.status === 401) {
      wasRefused ||= Boolean(key());
      forget();
      me = null;
      memory = {};
      show(signIn(wasRefused, offer));
      return leaving.abort();
    }
    if (error.message !== shownFailure) show(failure(error, () => navigate()));
    if (error.isPassing) setTimeout(() => signal.aborted || navigate(error.message), 1000 * RETRY_SECONDS);
  }

  main.ariaBusy = String(!shownFailure);
  try {
    wasRefused = await tryOfferedKey(signal);
    if (!key() && !isTyped) await findKey(navigate);
    me ??= await call("/me", { signal });
    const root = h("div.stack");
    await page(root, { me, memory, params: path.match(pattern).slice(1), query: new URLSearchParams(query), signal, fail });
    show(root);
  } catch (error) {
    fail(error);
  }
}

addEventListener("hashchange", () => navigate());
navigate();
