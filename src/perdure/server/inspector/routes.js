// What the address names: a page, as in #/spend, or a session and a place in it, as in #ID?at=12.

import { h } from "./dom.js";

export function current() {
  const [path, query] = location.hash.slice(1).split("?");
  const place = Object.fromEntries(new URLSearchParams(query));
  return !path || path.startsWith("/") ? { page: path.slice(1), place } : { session: path, place };
}

export function hashOf(id, place) {
  const query = String(new URLSearchParams(place));
  return `#${encodeURIComponent(id)}${query && `?${query}`}`;
}

export const open = (id) => (location.hash = hashOf(id));
export const sessionLink = (id, place, words = id) => h("a", { href: hashOf(id, place), dir: "auto" }, words);

/** Controls whose values are kept in the address, so that a view can be reloaded and shared. */
export function keptInAddress(controls, onChange) {
  const { page, place } = current();
  for (const [name, control] of Object.entries(controls)) {
    if (name in place) control.value = place[name];
    control.addEventListener("change", () => {
      const values = Object.entries(controls).map(([name, { value }]) => [name, value]);
      history.replaceState(null, "", `#/${page}?${new URLSearchParams(values.filter(([, value]) => value))}`);
      onChange();
    });
  }
  return controls;
}
