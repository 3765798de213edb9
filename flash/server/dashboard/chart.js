// Lines over steps. Where a point stands for several steps, a band shows their lowest and highest values.

import { fill, h, patch, svg } from "./dom.js";
import { count, number } from "./format.js";
import { axis, nearest, scale, smoothed, tickLabel, ticks } from "./scales.js";

const [TOP, RIGHT, BOTTOM] = [8, 14, 22];
const DOTTED_UP_TO = 30;

export class Chart {
  #lines = [];
  #smooth = false;
  #cursor = null;
  #steps = [];
  #place = null;
  #caption = h("figcaption");
  #plot = svg("g");
  #marks = svg("g");
  #legend = h("div.legend");
  #area = h(
    "div.area",
    {
      tabindex: 0,
      role: "img",
      onpointermove: (event) => this.#point(event),
      onpointerleave: () => this.#read(null),
      onblur: () => this.#read(null),
      onkeydown: (event) => this.#press(event),
    },
    svg("svg", { "aria-hidden": "true" }, this.#plot, this.#marks),
  );
  #value = h("output");
  element = h("figure.chart", h("div.row", this.#caption, this.#value), this.#area, this.#legend);

  constructor() {
    new ResizeObserver(() => this.#draw()).observe(this.#area);
  }

  // A line is a curve from the server with its `stride`, and among several with a `name` and a `colour`.
  show({ title, hint }, lines, smooth) {
    [this.#lines, this.#smooth] = [lines, smooth];
    this.#steps = [...new Set(lines.flatMap((line) => line.steps))].sort((a, b) => a - b);
    patch(this.#caption, h("h3", title), hint && h("p", hint));
    this.#area.ariaLabel = `${title}, by step. The arrow keys read its values.`;
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#area;
    if (!width || !this.#steps.length) return;
    const [low, high] = [this.#lines.flatMap((line) => line.low), this.#lines.flatMap((line) => line.high)];
    const { levels, ends } = axis(Math.min(...low), Math.max(...high), height / 45);
    const left = 12 + 6.5 * Math.max(3, ...levels.map((level) => tickLabel(level).length));
    const last = Math.max(this.#steps.at(-1), 2);
    const x = scale([0, last], [left, width - RIGHT]);
    const y = scale(ends, [height - BOTTOM, TOP]);
    this.#place = { x, y, height, stepAt: scale([left, width - RIGHT], [0, last]) };
    fill(
      this.#plot,
      levels.map((level) => [
        svg("line.grid", { x1: left, x2: width - RIGHT, y1: y(level), y2: y(level) }),
        svg("text.level", { x: left - 8, y: y(level) }, tickLabel(level)),
      ]),
      ticks(0, last, width / 70, { least: 1 }).map((step) => svg("text", { x: x(step), y: height - 4 }, tickLabel(step))),
      this.#lines.map((line) => this.#trace(line)),
    );
    this.#read(this.#cursor);
  }

  #trace({ steps, mean, low, high, stride, colour = 0 }) {
    const { x, y } = this.#place;
    const points = (values) => values.map((value, at) => `${x(steps[at]).toFixed(1)},${y(value).toFixed(1)}`);
    const dot = (value, at) => svg("circle", { cx: x(steps[at]), cy: y(value), r: 2.5 });
    return svg(
      `g.colour-${colour}`,
      stride > 1 && svg("polygon.band", { points: [...points(high), ...points(low).reverse()].join(" ") }),
      this.#smooth && svg("polyline.raw", { points: points(mean).join(" ") }),
      svg("polyline", { points: points(this.#smooth ? smoothed(mean) : mean).join(" ") }),
      steps.length <= (this.#smooth ? 1 : DOTTED_UP_TO) && mean.map(dot),
    );
  }

  // Shows the values at `step`, or with null the last ones.
  #read(step) {
    this.#cursor = step;
    if (!this.#place) return;
    const { x, y, height } = this.#place;
    const found = this.#lines.map((line) => {
      const hasEnded = step !== null && step - line.steps.at(-1) >= line.stride;
      return { ...line, at: step === null ? line.steps.length - 1 : hasEnded ? -1 : nearest(line.steps, step) };
    });
    const dot = ({ steps, mean, at, colour = 0 }) => svg(`circle.colour-${colour}`, { cx: x(steps[at]), cy: y(mean[at]), r: 4 });
    const rule = step !== null && svg("line.cursor", { x1: x(step), x2: x(step), y1: TOP, y2: height - BOTTOM });
    fill(this.#marks, rule && [rule, found.filter(({ at }) => at >= 0).map(dot)]);
    this.#value.ariaLive = step === null ? "off" : "polite";
    if (found[0].name) {
      patch(this.#value, h("small", step === null ? "latest" : `step ${count(step)}`));
      patch(this.#legend, found.map(({ name, colour, mean, at }) => h("span", swatch(colour), name, h("b", number(mean[at])))));
    } else patch(this.#value, h("b", number(found[0].mean[found[0].at])), h("small", where(found[0], step !== null)));
  }

  #point(event) {
    const step = this.#place?.stepAt(event.clientX - this.#area.getBoundingClientRect().left);
    if (step !== undefined) this.#read(this.#steps[nearest(this.#steps, step)]);
  }

  #press(event) {
    const last = this.#steps.length - 1;
    const [at, leap] = [this.#cursor === null ? last : nearest(this.#steps, this.#cursor), event.shiftKey ? 10 : 1];
    const to = { ArrowLeft: at - leap, ArrowRight: at + leap, Home: 0, End: last }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    this.#read(this.#steps[Math.min(Math.max(to, 0), last)]);
  }
}

export const swatch = (colour) => h(`i.swatch.colour-${colour}`);

function where({ steps, low, high, stride, at }, inFull) {
  if (stride === 1 || low[at] === high[at]) return `step ${count(steps[at])}`;
  const first = steps[at] - ((steps[at] - 1) % stride);
  return inFull ? `${number(low[at], 3)} to ${number(high[at], 3)} from step ${count(first)}` : `mean of ${steps[at] - first + 1} steps`;
}
