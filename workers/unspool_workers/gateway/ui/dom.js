// Makes elements and updates them in place. A string only ever becomes a text node.

const SVG_TAGS = new Set(["svg", "path", "rect", "line"]);

// Selected text keeps its old value until the reader lets go of it.
const heldBack = new Map();
document.addEventListener("selectionchange", () => {
  for (const [node, model] of [...heldBack]) patchNode(node, model);
});

/** Attributes and children that are null, undefined or false are left out. */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isGiven));
  return element;
}

/**
 * Make `parent` hold `children`, and keep the nodes that it has, so that focus, selection and
 * scrolling survive. Siblings that come and go need a `data-key`. A kept node keeps its handlers.
 */
export function patch(parent, ...children) {
  patchChildren(parent, h("div", {}, children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const old = [];
  for (const node of [...parent.childNodes]) {
    if (!keyOf(node) || keys.has(keyOf(node))) old.push(node);
    // A row that has left its list stays for as long as the reader is using it.
    else if (!(node.nodeName === "TR" && isInUse(node))) node.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const at = old.findIndex((each) => each.nodeName === node.nodeName && keyOf(each) === keyOf(node));
    if (at < 0) {
      parent.insertBefore(node, next);
      continue;
    }
    const [kept] = old.splice(at, 1);
    patchNode(kept, node);
    if (kept === next || isInUse(kept)) next = kept.nextSibling; // to move it would blur it
    else parent.insertBefore(kept, next);
  }
  for (const node of old) node.remove();
}

function patchNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    heldBack.delete(node);
    if (node.data === model.data) return;
    if (isSelected(node)) heldBack.set(node, model);
    else node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;
const keyOf = (node) => node.dataset?.key;
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}
