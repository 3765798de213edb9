// The bar above every page.

import { h, patch } from "./dom.js";
import { capital } from "./format.js";
import { button } from "./parts.js";
import { signOut } from "./session.js";

const THEME = "flash-theme";
const SECTIONS = { runs: ["Runs", "#/"], deployments: ["Deployments", "#/deployments"] };

const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (prefersDark.matches ? "dark" : "light");
root.dataset.theme = localStorage.getItem(THEME) ?? "";

const identity = (me) => `${me.org.name} · ${me.key_name}`;

export function showTop(me, section) {
  prefersDark.onchange = () => showTop(me, section);
  const other = (root.dataset.theme || systemTheme()) === "dark" ? "light" : "dark";
  function switchTheme() {
    // A choice that agrees with the system's is none, so that the page follows the system again.
    localStorage.setItem(THEME, (root.dataset.theme = other === systemTheme() ? "" : other));
    showTop(me, section);
  }
  const link = ([name, [label, href]]) => h("a", { href, "aria-current": name === section && "page" }, label);
  patch(
    document.getElementById("top"),
    h(
      "div.row",
      button("Skip to the page", () => document.getElementById("page").focus(), { class: "skip" }),
      h("a.brand", { href: "#/", "aria-label": "Flash" }, h("img", { src: "icon.svg", alt: "" }), h("span", "Flash")),
      h("nav.grows", { "aria-label": "Sections" }, me && Object.entries(SECTIONS).map(link)),
      me?.key_id && h("span.muted.clipped.identity", { title: identity(me) }, identity(me)),
      button(capital(other), switchTheme, { class: "quiet", "aria-label": `Switch to the ${other} theme` }),
      me && button("Sign out", signOut, { class: "quiet" }),
    ),
  );
}
