// Follows links without a reload, and keeps the page current. The server renders it anew whenever it may have changed.
import { morph } from "./morph.js";
import { isOwn } from "./paths.js";

// However large the page, refreshing it keeps the server busy for at most one part in this many.
const REST_FACTOR = 4;
const SHORTEST_REST = 200;
const RETRY = 2000;

const page = () => document.getElementById("page");
let shown = { path: location.pathname, html: "" };
let loading, stream, timer;
let [isStale, restUntil] = [false, 0];

export async function fetchPage(url, signal) {
  const reply = await fetch(url, { headers: { Accept: "text/html" }, signal });
  if (reply.redirected) {
    location.reload(); // The session has ended, so this leads to the login and back.
    throw new Error("Log in again");
  }
  return { ok: reply.ok, html: await reply.text() };
}

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

async function load(isAsked) {
  loading?.abort();
  clearTimeout(timer);
  const own = (loading = new AbortController());
  const began = performance.now();
  isStale = false;
  document.body.classList.toggle("loading", isAsked);
  const isShown = await fetchPage(location.href, own.signal).then(({ html }) => show(html), () => false);
  if (own.signal.aborted) return;
  loading = null;
  document.body.classList.remove("loading");
  document.getElementById("offline").hidden = isShown;
  const now = performance.now();
  restUntil = now + (isShown ? Math.max(SHORTEST_REST, (now - began) * (REST_FACTOR - 1)) : RETRY);
  isStale ||= !isShown;
  watch();
}

function show(html) {
  const isSamePage = shown.path === location.pathname;
  if (isSamePage && html === shown.html) return true;
  const next = parse(html);
  const fresh = next.getElementById("page");
  if (!fresh) return false;
  document.title = next.title;
  if (isSamePage) {
    morph(page(), fresh);
  } else {
    page().replaceWith(fresh);
    document.getElementById("main").focus({ preventScroll: true });
  }
  shown = { path: location.pathname, html };
  return true;
}

// A hidden tab lets go of its stream, since a browser has only six connections to a server.
function watch() {
  const wanted = !document.hidden && page().dataset.stream;
  if (stream?.wanted !== wanted || stream.readyState === EventSource.CLOSED) {
    stream?.close();
    stream = wanted ? Object.assign(new EventSource(wanted), { wanted }) : null;
    for (const name of stream ? ["dag", "run", "task", "ready", "error"] : []) stream.addEventListener(name, changed);
  }
  schedule();
}

function changed() {
  if (isStale) return;
  isStale = true;
  schedule();
}

function schedule() {
  clearTimeout(timer);
  const poll = Number(page().dataset.poll) * 1000;
  if (loading || document.hidden || !(isStale || poll)) return;
  timer = setTimeout(() => load(false), Math.max(restUntil - performance.now(), isStale ? 30 : poll));
}

export const refresh = () => page() && load(false);

export function go(url, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  return load(true);
}

if (page()) {
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]:not([target], [download], .prose a, [href^='#'])");
    if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    const url = new URL(link.getAttribute("href"), location);
    if (!isOwn(url)) return;
    event.preventDefault();
    const isElsewhere = url.pathname !== location.pathname || link.closest(".pages");
    go(url).then(() => isElsewhere && scrollTo(0, 0));
  });
  addEventListener("popstate", () => load(true));
  document.addEventListener("visibilitychange", () => {
    isStale = true;
    watch();
  });
  watch();
}
