// What is shown in place of a page that cannot be.

import { setTitle } from "../address.js";
import { fill, h } from "../dom.js";
import { restartAdvice } from "../outage.js";
import { button, empty, prose } from "../parts.js";

const home = () => h("a.button", { href: "#/" }, "All runs");

export function failure(error, retry) {
  if (error.status === undefined) console.error(error);
  const title = error.status === 404 ? "Not found" : "This page cannot be shown";
  setTitle(title);
  const actions = h("div.row", error.status !== 404 && button("Try again", retry, { class: "primary" }), home());
  return h("div", { role: "alert" }, empty(title, [prose(error.message), restartAdvice(error), error.isPassing && " This page keeps trying."], actions));
}

export function unknownPage(root) {
  setTitle("Not found");
  fill(root, empty("Not found", "The dashboard has no page at this address.", home()));
}
