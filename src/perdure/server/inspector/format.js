// Numbers, times and text for people.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });

const UNITS = [
  [86_400, "d", 3600, "h"],
  [3600, "h", 60, "min"],
  [60, "min", 1, "s"],
];

export const isActive = (status) => ["running", "paused", "waiting"].includes(status);
export const count = (number) => compact.format(number).replace("K", "k");
export const exact = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;
export const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function cost(dollars) {
  if (dollars > 0 && dollars < 0.0001) return "<$0.0001";
  const digits = dollars > 0 && dollars < 0.1 ? 4 : 2;
  return `$${dollars.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const [size, unit, partSize, partUnit] = UNITS.find(([size]) => seconds >= size);
  const part = Math.floor((seconds % size) / partSize);
  return `${Math.floor(seconds / size)} ${unit}${part ? ` ${part} ${partUnit}` : ""}`;
}

export function ago(ms) {
  const minutes = Math.floor((Date.now() - ms) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return relative.format(-minutes, "minute");
  if (minutes < 1440) return relative.format(-Math.floor(minutes / 60), "hour");
  return minutes < 10_080 ? relative.format(-Math.floor(minutes / 1440), "day") : new Date(ms).toLocaleDateString();
}

/** Spell out the characters that hide or reorder text, so that whoever approves a call sees all of it. */
export function printable(text) {
  const unseen = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060\u2066-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;
  return text.replaceAll("\r\n", "\n").replace(unseen, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}

/** JSON in which a number too long for a double keeps its digits: an id must be shown, and sent back, as it is. */
export function parseJson(text) {
  if (!/\d{16}/.test(text) || !JSON.rawJSON) return JSON.parse(text);
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, { source }) => (isRounded(value) ? JSON.rawJSON(source) : value));
}

export function jsonOrText(written) {
  try {
    return parseJson(written);
  } catch {
    return written;
  }
}
