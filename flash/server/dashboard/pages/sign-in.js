// Asks for a key.

import { setTitle } from "../address.js";
import { h } from "../dom.js";
import { command, notice } from "../parts.js";

export function signIn(wasRefused, offer) {
  setTitle("Sign in");
  // No `name`: nothing of this form can then end up in an address.
  const key = h("input", { id: "key", type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  const lasting = h("input", { type: "checkbox" });
  function onsubmit(event) {
    event.preventDefault();
    offer(key.value.trim(), lasting.checked);
  }
  const form = h(
    "form.card.stack.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    wasRefused && h("div", { role: "alert" }, notice("bad", "The server refused the key", h("p", "It is wrong, or was revoked."))),
    h("label.field", "API key", key),
    h("label.check", lasting, "Stay signed in on this browser"),
    h("button.primary", "Sign in"),
    h("p.muted", "Or let the command open this page with its own key:"),
    command("flash dashboard"),
  );
  return h("div", form);
}

export function refusedLink({ org }) {
  const text = `It is wrong, or was revoked. You are still signed in to ${org.name}.`;
  return h("div.refused-link", { role: "alert" }, notice("warn", "The server refused the link's key", h("p", text)));
}
