// A chat's system prompt and sampling.

import { call, runPath } from "../api.js";
import { h } from "../dom.js";
import { command } from "../parts.js";

export function chatSettings(url, signal) {
  const system = h("textarea", { rows: 4, placeholder: "As in training, if it had one" });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true });
  const most = h("input", { type: "number", min: 1, value: 512, required: true });
  const field = (label, control) => h("label.field", label, control);
  const fields = [field("System prompt", system), field("Temperature", temperature), field("Most tokens", most)];
  let followed = null;
  let loading = null;
  let trained = "";

  async function load(run) {
    const { spec } = await call(runPath(run), { signal });
    if (run !== followed) return;
    const isUntouched = system.value === trained;
    const typed = system.value;
    system.value = spec.environment.system ?? "";
    trained = system.value; // As the field has it, which changes line ends.
    if (!isUntouched) system.value = typed;
  }

  // Takes the system prompt of that checkpoint's run, unless the user has written another.
  function follow(checkpoint) {
    const [run] = checkpoint.split("/");
    if (run === followed) return loading;
    followed = run;
    loading = load(run);
    loading.catch(() => (followed = null));
    return loading;
  }

  function requestFor(turns) {
    const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...turns] : turns;
    return { messages, temperature: temperature.valueAsNumber, max_tokens: most.valueAsNumber };
  }

  return { element: h("section.card.stack", fields, h("div.field", "Base URL for a client", command(url))), follow, requestFor };
}
