// Views describe elements with `h`, and `render` changes the document to match. An element that stays is not made
// anew, so it keeps its focus, selection and scroll position. Strings always become text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const descriptions = new WeakMap();

export const $ = (id) => document.getElementById(id);

/**
 * `h("p.note", { onclick }, "text")`. Children that are null, false or "" are left out. Besides HTML's attributes:
 * `key` tells the items of a list apart, `width` is a CSS width, and `draw` fills an element that `h` cannot describe.
 * It is called with the element whenever `version` has changed.
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, attributes.class].filter(Boolean).join(" ");
  return { tag, attributes: { ...attributes, class: names || null }, children };
}

/** `handle` is given each event handler, and returns the function to install in its place. */
export function render(parent, children, handle) {
  const wanted = [...identified(children, "")];
  const identities = new Set(wanted.map(([identity]) => identity));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const identity = descriptions.get(node)?.identity;
    if (identities.has(identity) && !kept.has(identity)) kept.set(identity, node);
    else node.remove();
  }
  let place = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = kept.get(identity) ?? create(child, parent);
    kept.delete(identity);
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    if (child.tag) update(node, descriptions.get(node)?.attributes ?? {}, child, handle);
    else if (node.data !== String(child)) node.data = child;
    descriptions.set(node, { identity, attributes: child.attributes });
  }
}

/** A child with no key is known by its position, in which those that are left out count too. */
function* identified(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* identified(child, `${path}${index}.`);
    else if (child != null && child !== false && child !== "") {
      yield [`${child.tag} ${path}${child.attributes?.key == null ? index : `#${child.attributes.key}`}`, child];
    }
  }
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(element, before, { attributes, children }, handle) {
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (value === before[name] || ["key", "draw", "version", "value"].includes(name)) continue;
    if (name.startsWith("on")) element[name] = value ? handle(value) : null;
    else if (name === "width" && element.namespaceURI !== SVG) element.style.width = value;
    else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  if (!attributes.draw) render(element, children, handle);
  else if (attributes.version !== before.version) attributes.draw(element);
  if ("value" in attributes && (element.value !== attributes.value || element.localName === "option")) element.value = attributes.value;
}
