// Dragging along an axis of the parallel coordinates adds that range to the filter.
import { go } from "./live.js";

const SHORTEST = 0.02;

function conditions({ column, ends, log }, from, to) {
  const [scale, unscale] = log === undefined ? [Number, Number] : [Math.log, Math.exp];
  const [low, high] = JSON.parse(ends).map(scale);
  const at = (share) => Number(unscale(low + (high - low) * share).toPrecision(4));
  // An end is left open, since rounding it could shut out the very trial that is there.
  return [from > 0 && `"${column}" >= ${at(from)}`, to < 1 && `"${column}" <= ${at(to)}`].filter(Boolean);
}

document.addEventListener("pointerdown", (down) => {
  const axis = down.target.closest(".brush");
  if (!axis || down.button) return;
  down.preventDefault();
  const { dataset } = axis;
  const { bottom, height } = axis.getBoundingClientRect();
  const share = ({ clientY }) => Math.min(Math.max((bottom - clientY) / height, 0), 1);
  const range = (event) => [share(down), share(event)].sort((a, b) => a - b);
  const mark = axis.cloneNode();
  mark.setAttribute("class", "brushed");
  const dragging = new AbortController();
  const on = (name, listener) => addEventListener(name, listener, { signal: dragging.signal });
  const end = () => (dragging.abort(), mark.remove());
  on("pointermove", (event) => {
    const [from, to] = range(event);
    mark.setAttribute("y", `${100 - to * 100}%`);
    mark.setAttribute("height", `${(to - from) * 100}%`);
    axis.ownerSVGElement?.append(mark);
  });
  on("pointercancel", end);
  on("pointerup", (event) => {
    end();
    const [from, to] = range(event);
    if (to - from < SHORTEST) return;
    const url = new URL(location);
    url.searchParams.set("q", [url.searchParams.get("q"), ...conditions(dataset, from, to)].filter(Boolean).join(" and "));
    url.searchParams.delete("page");
    document.activeElement.blur();
    go(url);
  });
});
