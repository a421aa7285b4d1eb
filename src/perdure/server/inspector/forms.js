// Forms made from a JSON Schema. The server checks what they send, and its complaint is shown in the form.

import { newKey } from "./api.js";
import { fill, h } from "./dom.js";
import { parseJson, printable } from "./format.js";

const DEEPEST = 4; // a type that holds itself is written as JSON from there on

/** `send(value, key)` is called with the same key until the value changes, so a second try cannot count twice. */
export function schemaForm(schema, { name, verb, send }) {
  const root = schema ?? {};
  const { element, read } = control(root, { root, name, isRequired: schema !== null, depth: 0 });
  let key = newKey();
  const form = submitted(async () => {
    await send(read() ?? null, key);
    key = newKey();
  });
  form.addEventListener("input", () => (key = newKey()));
  form.prepend(element, h("div.buttons", h("button.primary", verb)));
  return form;
}

/** A form that gives `work` the button that was pressed, does one thing at a time, and shows what went wrong. */
export function submitted(work, ...children) {
  const problem = h("p.problem", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    fill(problem);
    try {
      await work(event.submitter);
    } catch (error) {
      fill(problem, error.message);
    }
    form.ariaBusy = null;
  };
  const form = h("form.form", { onsubmit }, children, problem);
  return form;
}

/** Gives an `element`, and `read` for its value, which is undefined if it was left empty. */
function control(given, place) {
  const { schema, isNullable } = resolved(given, place.root);
  const here = { ...place, isRequired: place.isRequired && !isNullable };
  const { element, read } = builderFor(schema, here)(schema, here);
  const orNull = (value) => (value === undefined && isNullable && place.isRequired ? null : value);
  return { element, read: () => orNull(read()) };
}

function resolved(schema, root) {
  const follow = (one) => ({ ...root.$defs?.[one.$ref?.split("/").at(-1)], ...one });
  const { anyOf = [], ...own } = follow(schema);
  const others = anyOf.filter((one) => one.type !== "null");
  const isNullable = others.length < anyOf.length;
  return { schema: others.length === 1 ? { ...follow(others[0]), ...own } : own, isNullable };
}

function builderFor(schema, { root, depth, isRequired }) {
  if (schema.enum || "const" in schema || schema.type === "boolean") return choice;
  if (schema.type === "string") return words;
  if (schema.type === "integer" || schema.type === "number") return number;
  if (schema.type === "array" && resolved(schema.items ?? {}, root).schema.enum) return several;
  return schema.properties && depth < DEEPEST && (isRequired || !depth) ? group : asJson;
}

function caption({ description }, { name, isRequired }) {
  const hint = [description, !isRequired && "optional"].filter(Boolean).join(" · ");
  return h("span.asked", h("b", printable(name)), hint && h("span.hint", hint));
}

function labelled(schema, place, input) {
  const usual = schema.default ?? "";
  if (usual !== "") input.placeholder = typeof usual === "string" ? usual : JSON.stringify(usual);
  return h("label.field", caption(schema, place), input);
}

const grouped = (schema, place, inside) =>
  h("div.field", { role: "group", "aria-label": place.name }, caption(schema, place), inside);

function group(schema, place) {
  const members = Object.entries(schema.properties).map(([name, member]) => {
    const isRequired = schema.required?.includes(name) ?? false;
    return { name, ...control(member, { ...place, name, isRequired, depth: place.depth + 1 }) };
  });
  const elements = members.map((member) => member.element);
  return {
    element: place.depth ? grouped(schema, place, h("div.members.inner", elements)) : h("div.members", elements),
    read: () => Object.fromEntries(members.map(({ name, read }) => [name, read()])),
  };
}

function options(type, values, schema, place) {
  const name = newKey();
  const required = place.isRequired && type === "radio";
  const inputs = values.map((value) =>
    h("input", { type, name, required, checked: [schema.default].flat().includes(value) }),
  );
  const shown = (value) => (typeof value === "boolean" ? (value ? "Yes" : "No") : printable(String(value)));
  const labels = values.map((value, at) => h("label.option", inputs[at], shown(value)));
  return {
    element: grouped(schema, place, h("div.buttons", labels)),
    chosen: () => values.filter((_, at) => inputs[at].checked),
  };
}

function choice(schema, place) {
  const values = schema.enum ?? ("const" in schema ? [schema.const] : [true, false]);
  const { element, chosen } = options("radio", values, schema, place);
  return { element, read: () => chosen()[0] };
}

function several(schema, place) {
  const { element, chosen } = options("checkbox", resolved(schema.items, place.root).schema.enum, schema, place);
  return { element, read: () => (chosen().length || place.isRequired || schema.default ? chosen() : undefined) };
}

function words(schema, place) {
  const type = { date: "date", "date-time": "datetime-local", time: "time" }[schema.format];
  const isOneLine = type || schema.format || schema.pattern || schema.maxLength <= 100;
  const input = h(isOneLine ? "input" : "textarea", { type, rows: 1, required: place.isRequired });
  const value = () => (type === "datetime-local" ? new Date(input.value).toISOString() : input.value);
  return { element: labelled(schema, place, input), read: () => (input.value ? value() : undefined) };
}

function number(schema, place) {
  const step = schema.type === "integer" ? 1 : "any";
  const bounds = { min: schema.minimum, max: schema.maximum };
  const input = h("input", { type: "number", step, required: place.isRequired, ...bounds });
  const value = () => (/^-?[1-9]\d*$/.test(input.value) ? parseJson(input.value) : input.valueAsNumber);
  return { element: labelled(schema, place, input), read: () => (input.value ? value() : undefined) };
}

function asJson(schema, place) {
  const placeholder = { array: "JSON: […]", object: "JSON: {…}" }[schema.type] ?? "JSON";
  const input = h("textarea.json", { rows: 1, spellcheck: "false", placeholder, required: place.isRequired });
  const read = () => {
    try {
      return input.value.trim() ? parseJson(input.value) : undefined;
    } catch {
      throw new Error(`${place.name} must be JSON. Text goes in double quotes.`);
    }
  };
  return { element: labelled(schema, place, input), read };
}
