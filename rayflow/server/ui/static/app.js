// Starts every part, and handles what is the same on all pages.
import "./brush.js";
import "./forms.js";
import "./log-viewer.js";
import "./pan-zoom.js";
import { go, refresh } from "./live.js";

const root = document.documentElement;

function remember(name, value) {
  document.cookie = `rayflow_${name}=${encodeURIComponent(value)}; path=/; max-age=31536000; samesite=lax`;
}

// The server writes the times, so it has to know the browser's zone.
const cookies = document.cookie;
const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
remember("zone", zone);
if (!cookies.split("; ").includes(`rayflow_zone=${encodeURIComponent(zone)}`)) refresh();

const toggles = {
  clock: (button) => (button.dataset.shown === "utc" ? "local" : "utc"),
  theme() {
    const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    return (root.dataset.theme || usual) === "dark" ? "light" : "dark";
  },
};

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-toggle]");
  if (!button) return;
  const name = button.dataset.toggle;
  remember(name, (root.dataset[name] = toggles[name](button)));
  refresh();
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("select[data-go]") && target.value) go(target.value);
});

let typing;
document.addEventListener("input", ({ target }) => {
  if (!target.dataset.filter) return;
  clearTimeout(typing);
  typing = setTimeout(() => {
    if (!target.isConnected) return;
    const url = new URL(location);
    url.searchParams.delete("page");
    if (target.value) url.searchParams.set(target.dataset.filter, target.value);
    else url.searchParams.delete(target.dataset.filter);
    go(url, { replace: true });
  }, 120);
});

const STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function neighbour(cell, [down, right]) {
  const rows = cell.closest("table").rows;
  let [row, column] = [cell.parentElement.rowIndex, cell.cellIndex];
  while ((cell = rows[(row += down)]?.cells[(column += right)])) {
    const control = cell.querySelector("a[href], button:enabled");
    if (control) return control;
  }
}

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const cell = event.target.closest("td, th");
  const next =
    event.key === "/"
      ? document.querySelector(".search:has(kbd) input")
      : cell && STEPS[event.key] && neighbour(cell, STEPS[event.key]);
  if (!next) return;
  event.preventDefault();
  next.focus();
});

// Pointing at a curve, or at its row of the legend, brings it forward in both.
document.addEventListener("pointerover", ({ target }) => {
  const curve = target.closest("[data-curve]")?.dataset.curve;
  for (const one of document.querySelectorAll(".pointed")) one.classList.remove("pointed");
  for (const one of curve ? target.closest(".plot").querySelectorAll(`[data-curve="${curve}"]`) : []) {
    one.classList.add("pointed");
  }
});
