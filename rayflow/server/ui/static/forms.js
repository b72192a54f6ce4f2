// Dialogs, and the forms and buttons that call the REST API. data-request names the route, and data-then what follows.
import { call } from "./api.js";
import { toast } from "./dom.js";
import { bodyOf, keyOf } from "./form-body.js";
import { fetchPage, go, parse, refresh } from "./live.js";
import { isOwn, publicPath } from "./paths.js";
import { previews } from "./previews.js";

const dialog = document.getElementById("dialog");
const dagPage = ({ dag_id }) => publicPath(`/dags/${encodeURIComponent(dag_id)}`);

function wantedPage() {
  const home = publicPath("/");
  try {
    const next = new URL(new URLSearchParams(location.search).get("next") ?? home, location);
    return isOwn(next) ? next : home;
  } catch {
    return home;
  }
}

const SEQUELS = {
  run: (run) => go(`${dagPage(run)}/runs/${encodeURIComponent(run.dag_run_id)}`),
  backfills: (backfill) => go(`${dagPage(backfill)}?tab=backfills`),
  login: () => location.assign(publicPath("/login")),
  leave: ({ url }) => location.assign(url),
  enter: () => location.replace(wantedPage()),
};

const finish = (source, answer) => (SEQUELS[source.dataset.then] ?? refresh)(answer);

function clearProblems(form) {
  for (const problem of form.querySelectorAll(".problem")) problem.textContent = "";
  for (const control of form.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
}

function showProblem(form, error) {
  const control = [...form.elements].find((one) => one.name && [one.name, keyOf(one)].includes(error.field));
  const beside = control?.closest(".field")?.querySelector(".problem");
  (beside ?? form.querySelector(".problem[role=alert]")).textContent = error.message;
  control?.setAttribute("aria-invalid", "true");
  control?.closest("details")?.setAttribute("open", "");
  return control;
}

async function submit(form, button) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  clearProblems(form);
  try {
    const answer = await call(form.dataset.request, bodyOf(form, button?.dataset.body));
    for (const { dataset } of form.querySelectorAll("[data-also]:checked")) {
      await call(dataset.also, dataset.body).catch((error) => toast(error.message));
    }
    dialog?.close();
    await finish(form, answer);
  } catch (error) {
    if (dialog?.contains(form) && !dialog.open) dialog.showModal();
    showProblem(form, error)?.focus();
  } finally {
    form.ariaBusy = null;
  }
}

// Nothing can be sent until the preview shows what the form now says.
let previewing;
async function preview(form, delay) {
  previewing?.abort();
  const { signal } = (previewing = new AbortController());
  const [box, button] = [form.querySelector(".preview"), form.querySelector(".primary")];
  button.disabled = true;
  await new Promise((resolve) => setTimeout(resolve, delay));
  try {
    const isOwnRoute = form.dataset.preview !== form.dataset.request;
    const answer = await call(form.dataset.preview, bodyOf(form, isOwnRoute ? "" : '{"dry_run": true}'), signal);
    clearProblems(form);
    box.replaceChildren(...previews[form.dataset.shows](answer, form));
    button.disabled = !answer.total_entries;
  } catch (error) {
    if (signal.aborted) return;
    clearProblems(form);
    box.replaceChildren();
    showProblem(form, error);
  }
}

async function openDialog(url) {
  const { ok, html } = await fetchPage(url);
  const fetched = parse(html);
  if (!ok) throw new Error(fetched.getElementById("refusal")?.textContent ?? "The server could not show this form.");
  const form = fetched.querySelector("form");
  dialog.replaceChildren(form);
  if (form.hasAttribute("data-at-once")) return submit(form);
  if (!dialog.open) dialog.showModal();
  if (form.dataset.preview) await preview(form, 0);
}

async function press(button) {
  const { dialog: url, request, body, confirm: question } = button.dataset;
  if (url) return openDialog(url);
  if (!question || confirm(question)) await finish(button, await call(request, body));
}

const pressed = new WeakSet();
document.addEventListener("click", async ({ target }) => {
  if (target.closest("[data-close]")) dialog.close();
  const button = target.closest("button[data-dialog], button[data-request]");
  if (!button || pressed.has(button)) return;
  pressed.add(button);
  await press(button).catch((error) => toast(error.message));
  pressed.delete(button);
});

document.addEventListener("submit", (event) => {
  event.preventDefault();
  submit(event.target, event.submitter);
});

document.addEventListener("input", ({ target: { form, name } }) => {
  if (form?.dataset.preview && name !== "note") preview(form, 150);
});
