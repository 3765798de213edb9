// Shows the page that the address names. The one before stays until the new one has its data.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { comparePage } from "./pages/compare.js";
import { deploymentsPage } from "./pages/deployments.js";
import { failure, unknownPage } from "./pages/failure.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { signIn } from "./pages/sign-in.js";
import { askOtherTabs, forget, key, takeKeyFromAddress } from "./session.js";
import { showTop } from "./top.js";

const ROUTES = [
  [/^\/?$/, runsPage, "runs"],
  [/^\/runs\/([\w-]+)(?:\/(\w+))?$/, runPage, "runs"],
  [/^\/compare$/, comparePage, "runs"],
  [/^\/deployments$/, deploymentsPage, "deployments"],
];

const main = document.getElementById("page");
let me = null;
let leaving = new AbortController();

async function navigate() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  if (takeKeyFromAddress()) me = null;
  const [path, query] = location.hash.slice(1).split("?");
  const [pattern, page, section] = ROUTES.find(([one]) => one.test(path)) ?? [/^/, unknownPage];

  function show(content) {
    if (signal.aborted) return;
    const [isFirst, focused] = [!main.querySelector("div"), document.activeElement.id];
    showTop(me, section);
    fill(main, content);
    main.ariaBusy = "false";
    const kept = content.querySelector(`[autofocus], [id="${CSS.escape(focused)}"]`);
    if (kept || !isFirst) (kept ?? main).focus({ preventScroll: true });
    if (!kept) scrollTo(0, 0);
  }

  function fail(error) {
    if (signal.aborted) return;
    if (error.status !== 401) return show(failure(error, navigate));
    const wasRefused = Boolean(key());
    forget();
    me = null;
    show(signIn(wasRefused, navigate));
  }

  main.ariaBusy = "true";
  try {
    if (!key()) await askOtherTabs();
    me ??= await call("/me", { signal });
    const root = h("div.stack");
    await page(root, { me, params: path.match(pattern).slice(1), query: new URLSearchParams(query), signal, fail });
    show(root);
  } catch (error) {
    fail(error);
  }
}

addEventListener("hashchange", navigate);
navigate();
