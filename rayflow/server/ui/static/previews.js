// What a clear, a mark or a backfill would touch.
import { counted, make } from "./dom.js";

const MOST_LISTED = 100;

const clock = (moment, form) => new Date(moment).toLocaleString("sv", form.querySelector("[data-utc]") ? { timeZone: "UTC" } : {});

function listing(summary, rows, total) {
  const lines = rows.slice(0, MOST_LISTED).map((cells) => make("li", "", ...cells.map((cell) => make("span", "", cell))));
  if (total > lines.length) lines.push(make("li", "muted", `and ${(total - lines.length).toLocaleString("en")} more`));
  return [make("b", "", summary), make("ul", "", ...lines)];
}

export const previews = {
  instances({ task_instances: found, total_entries: total }) {
    const rows = found.map((one) => [
      one.task_id + (one.map_index < 0 ? "" : ` [${one.rendered_map_index}]`),
      `${one.dag_id} / ${one.dag_run_id}`,
      one.change === "added" ? "to be added" : `${one.state?.replaceAll("_", " ") ?? "not started"}, to be ${one.change}`,
    ]);
    return listing(total ? `This changes ${counted(total, "task instance")}` : "This changes nothing", rows, total);
  },

  dates({ backfills: found, total_entries: total, left_alone: alone }, form) {
    const rows = found.slice(0, MOST_LISTED).map((one) => [clock(one.logical_date, form), "", one.is_rerun ? "rerun" : "new"]);
    const left = alone.success + alone.failed + alone.unfinished;
    return listing(`This starts ${counted(total, "run")}${left ? `, and leaves ${left} alone` : ""}`, rows, total);
  },
};
