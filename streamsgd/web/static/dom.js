// Building elements. A string only ever becomes a text node, so no name can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const empty = (text) => element("p", "empty", text);

// What has not changed is left alone, so that a selection or a tooltip outlasts a refresh.
export function fill(id, ...children) {
  const target = byId(id);
  const fresh = target.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(target)) target.replaceChildren(...fresh.childNodes);
}

export function placed(node, from, to) {
  node.style.left = `${100 * from}%`;
  if (to !== undefined) node.style.width = `${100 * (to - from)}%`;
  return node;
}
