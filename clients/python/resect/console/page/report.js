// An edit's signed report, in a frame that may run nothing.

import { byId, el, fill, sentence } from "./dom.js";
import { begin } from "./work.js";

export function showReport(id) {
  return begin(async (run) => {
    const report = await run("Preparing the report", "get-report", { ablation_id: id }).catch((failure) => failure);
    if (report.status === "CANCELLED") return;
    const failed = report instanceof Error;
    fill("report-note", failed && el("p.notice.bad.text", `${sentence(report.message)}.`));
    for (const [form, type] of [
      ["html", "text/html"],
      ["json", "application/json"],
    ]) {
      const link = byId(`report-${form}`);
      URL.revokeObjectURL(link.href);
      const href = failed ? "" : URL.createObjectURL(new Blob([report[form]], { type }));
      Object.assign(link, { hidden: failed, href, download: `report-${id}.${form}` });
    }
    Object.assign(byId("report-page"), { hidden: failed, srcdoc: report.html ?? "" });
    byId("report").showModal();
  });
}
