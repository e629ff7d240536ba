/** The form and the chart. Whatever a user or the model wrote is set as text. */

import { get, put } from "./store.js";
import type { Report, Request } from "./worker.js";

const element = (id: string) => document.getElementById(id) as HTMLInputElement;
const worker = new Worker(`worker.js${location.search}`, { type: "module" });
const WHEN_IDLE = ["train", "ask", "weights", "config", "reset"];
let isIdle = false;

/** Buttons are never really disabled, since one that has the keyboard's focus would lose it. */
function setIdle(idle: boolean, canStop = !idle) {
  isIdle = idle;
  for (const id of WHEN_IDLE) element(id).ariaDisabled = `${!idle}`;
  element("stop").ariaDisabled = `${!canStop}`;
}

function send(request: Request) {
  if (!isIdle) return;
  setIdle(false);
  element("error").textContent = "";
  worker.postMessage(request);
}

function draw(losses: number[]) {
  const top = Math.max(...losses);
  const points = losses.map(
    (loss, at) => `${(100 * at) / (losses.length - 1 || 1)},${100 - (100 * loss) / (top || 1)}`,
  );
  element("curve").setAttribute("points", [...points, ...points.slice(-1)].join(" "));
  element("scale").textContent = losses.length
    ? `The loss of steps 1 to ${losses.length}, on a scale from 0 to ${top.toFixed(2)}.`
    : "The loss of each step will show here.";
}

function download(file: File) {
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(file),
    download: file.name,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function setRows(text: string) {
  element("rows").value = text;
  put("rows", text);
}

worker.onmessage = ({ data }: MessageEvent<Report>) => {
  for (const id of ["engine", "status", "error", "before", "after"] as const) {
    if (data[id] !== undefined) element(id).textContent = data[id];
  }
  if (data.loaded !== undefined) element("loading").setAttribute("value", `${data.loaded}`);
  if (data.error && !data.engine && !element("loading").hidden)
    element("engine").textContent = "The model did not load. The cause is below.";
  if (data.engine || data.error) element("loading").hidden = true;
  if (data.losses) draw(data.losses);
  if (data.file) download(data.file);
  if (data.isIdle) setIdle(true);
};
worker.onerror = () => {
  element("error").textContent =
    "The trainer has stopped. Reload the page: finished steps are kept.";
};

element("training").onsubmit = (event) => {
  event.preventDefault();
  const number = (id: string) => element(id).valueAsNumber;
  send({
    kind: "train",
    text: element("rows").value,
    steps: number("steps"),
    batch: number("batch"),
    lr: number("lr"),
  });
};
element("asking").onsubmit = (event) => {
  event.preventDefault();
  send({ kind: "ask", question: element("question").value });
};
element("stop").onclick = () => worker.postMessage({ kind: "stop" });
element("weights").onclick = () => send({ kind: "weights" });
element("config").onclick = () => send({ kind: "config" });
element("reset").onclick = () =>
  isIdle && confirm("Forget every step so far?") && send({ kind: "reset" });
element("sample").onclick = async () => setRows(await (await fetch("lighthouse.jsonl")).text());
element("rows").oninput = () => put("rows", element("rows").value);
element("file").onchange = async () => {
  const bytes = await element("file").files?.[0]?.arrayBuffer();
  try {
    if (bytes) setRows(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch {
    element("error").textContent =
      "That file is not in UTF-8. Save it as UTF-8, and open it again.";
  }
};

setIdle(false, false);
draw([]);
element("rows").value ||= (await get<string>("rows")) ?? "";
