// A chat's system prompt, tools and sampling.

import { call, runPath } from "../api.js";
import { h } from "../dom.js";
import { command } from "../parts.js";

// What the training rows shared. A checkpoint of format 1 does not record that.
async function promptingOf(checkpoint, signal) {
  const [run, step] = checkpoint.split("/");
  try {
    return await call(runPath(run, `/checkpoints/${step}/prompting.json`), { signal });
  } catch (error) {
    if (error.status !== 404) throw error;
    const { spec } = await call(runPath(run), { signal });
    return { system: spec.environment.system, tools: [] };
  }
}

export function chatSettings(url, signal) {
  const system = h("textarea", { rows: 4, placeholder: "As in training, if it had one" });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true });
  const most = h("input", { type: "number", min: 1, value: 512, required: true });
  const field = (label, control) => h("label.field", label, control);
  const fields = [field("System prompt", system), field("Temperature", temperature), field("Most tokens", most)];
  let followed = null;
  let loading = null;
  let trained = "";
  let tools = [];

  async function load(checkpoint) {
    const prompting = await promptingOf(checkpoint, signal);
    if (checkpoint !== followed) return;
    tools = prompting.tools;
    const isUntouched = system.value === trained;
    const typed = system.value;
    system.value = prompting.system ?? "";
    trained = system.value; // As the field has it, which changes line ends.
    if (!isUntouched) system.value = typed;
  }

  // Takes that checkpoint's tools, and its system prompt unless the user has written another.
  function follow(checkpoint) {
    if (checkpoint === followed) return loading;
    followed = checkpoint;
    loading = load(checkpoint);
    loading.catch(() => (followed = null));
    return loading;
  }

  function requestFor(turns) {
    const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...turns] : turns;
    return { messages, tools, temperature: temperature.valueAsNumber, max_tokens: most.valueAsNumber };
  }

  return { element: h("section.card.stack", fields, h("div.field", "Base URL for a client", command(url))), follow, requestFor };
}
