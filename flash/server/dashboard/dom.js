// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

export const h = (tag, ...rest) => build(tag, (name) => document.createElement(name), rest);
export const svg = (tag, ...rest) => build(tag, (name) => document.createElementNS("http://www.w3.org/2000/svg", name), rest);

// `tag` may carry classes, as in "div.card.wide". Attributes are optional, and `onclick` and its like take functions.
function build(tag, create, children) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  const { class: more, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length || more) element.setAttribute("class", [...classes, more].filter(Boolean).join(" "));
  element.handlers = Object.keys(attributes).filter((key) => key.startsWith("on"));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (isShown(value)) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;
const asNode = (child) => (child instanceof Node ? child : new Text(child));
const nodes = (children) => children.flat(Infinity).filter(isShown).map(asNode);

export const fill = (parent, ...children) => parent.replaceChildren(...nodes(children));

// As `fill`, but it changes only what differs, so that focus and selected text outlast a refresh.
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, at) => (present[at] ? morph(present[at], node) : parent.append(node)));
}

function morph(old, node) {
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of [...old.handlers, ...node.handlers]) old[name] = node[name];
  old.handlers = node.handlers;
  if (old.type === "checkbox") old.checked = node.checked;
  patch(old, ...node.childNodes);
}
