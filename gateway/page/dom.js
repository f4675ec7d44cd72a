// Builds and updates elements. Data from the mesh is always added as text, never as markup.

export const $ = (id) => document.getElementById(id);
export const count = (n) => n.toLocaleString("en");
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const duration = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(2)} s`);

// An element among others of its kind has a `data-key`, by which `update` finds it again.
export function node(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child !== ""));
  return element;
}

export const line = (classes, ...children) => node("p", { class: classes }, ...children);

// Makes the parent's children like these, and touches only what differs. So a selection stays, and a
// screen reader announces only changes.
export function update(parent, ...children) {
  const wanted = [...node("div", {}, ...children).childNodes];
  const keyOf = (child) => child.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const child of [...parent.childNodes]) if (keyOf(child) && !keys.has(keyOf(child))) child.remove();
  wanted.forEach((fresh, index) => {
    const present = parent.childNodes[index];
    if (present?.nodeName !== fresh.nodeName || keyOf(present) !== keyOf(fresh)) {
      parent.insertBefore(fresh, present ?? null);
    } else if (fresh instanceof Text) {
      if (present.data !== fresh.data) present.data = fresh.data;
    } else {
      for (const { name } of [...present.attributes]) if (!fresh.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of fresh.attributes) set(present, name, value);
      update(present, ...fresh.childNodes);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function set(element, name, value) {
  if (element.getAttribute(name) !== value) element.setAttribute(name, value);
}
