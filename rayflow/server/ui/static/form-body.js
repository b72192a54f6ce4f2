// From a form's controls to JSON. It is built as text, since JavaScript would round 2**63 and turn 1.0 into 1.
import { Refusal } from "./api.js";

const quote = JSON.stringify;
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;

function checked(text, control) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Refusal(`This is not valid JSON. ${error.message}`, control.name);
  }
  return text.trim();
}

// Each gives JSON, or nothing to leave the field out.
const READERS = {
  string: ({ value }) => quote(value),
  optional: ({ value }) => quote(value || null),
  omitted: ({ value }) => value && quote(value),
  words: ({ value }) => value.trim() && quote(value.split(",").map((word) => word.trim()).filter(Boolean)),
  boolean: (control) => quote(control.checked),
  number: ({ value }) => value && (NUMBER.test(value) ? value : quote(Number(value))),
  moment: ({ value, dataset }) => value && quote(new Date(value + ("utc" in dataset ? "Z" : ""))),
  json: (control) => control.value.trim() && checked(control.value, control),
  list: (control) => `[${[...control.querySelectorAll(":checked")].map((box) => box.value)}]`,
};

// The text between the braces of an object.
function members(text, control) {
  if (text.trim() && !checked(text, control).startsWith("{")) throw new Refusal("Give a JSON object.", control.name);
  return text.trim().slice(1, -1).trim();
}

export const keyOf = ({ name, dataset }) => (dataset.in ? name.slice(dataset.in.length + 1) : name);

const boxesOf = (control) => [...(control.elements ?? [])];
const isEmpty = (control) => !control.value && !boxesOf(control).some((box) => box.checked);
const isUntouched = (control) =>
  control.value === control.defaultValue && boxesOf(control).every((box) => box.checked === box.defaultChecked);

function jsonOf(control) {
  const { kind = "string", nullable, given } = control.dataset;
  if (given && isUntouched(control)) return given;
  return nullable !== undefined && isEmpty(control) ? "null" : READERS[kind](control);
}

function entry(control) {
  if (!control.validity.valid) throw new Refusal(control.validationMessage, control.name);
  if (control.dataset.kind === "members") return members(control.value, control);
  const value = jsonOf(control);
  return value && `${quote(keyOf(control))}:${value}`;
}

const object = (entries) => `{${entries.filter(Boolean).join(",")}}`;

// Of two members with one name, the later counts.
export function bodyOf(form, last = "") {
  const own = [members(form.dataset.body ?? "", form)];
  const nested = {};
  for (const control of form.elements) {
    const isOption = control.type === "radio" || (control.type === "checkbox" && control.dataset.kind === "members");
    if (!control.name || (isOption && !control.checked)) continue;
    (control.dataset.in ? (nested[control.dataset.in] ??= []) : own).push(entry(control));
  }
  const inner = Object.entries(nested).map(([name, entries]) => `${quote(name)}:${object(entries)}`);
  return object([...own, ...inner, members(last, form)]);
}
