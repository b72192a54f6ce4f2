// When a question leaves the page, another takes its place under the pointer. A double click must not answer that one.
const SETTLING_MS = 1000;

const cards = () => [...document.querySelectorAll("form.question")];
let [shown, settling] = [cards().map(({ id }) => id), null];

new MutationObserver(() => {
  const before = shown;
  shown = cards().map(({ id }) => id);
  if (before.every((id, place) => id === shown[place])) return;
  document.body.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => document.body.classList.remove("settling"), SETTLING_MS);
}).observe(document.body, { childList: true, subtree: true });
