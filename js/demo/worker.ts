/** Holds the trainer, so that the page stays free. */

import { type Row, Trainer } from "../src/index.js";
import { get, put } from "./store.js";

export type Request =
  | { kind: "train"; text: string; steps: number; batch: number; lr: number }
  | { kind: "ask"; question: string }
  | { kind: "stop" | "weights" | "config" | "reset" };

/** Each key changes one part of the page. */
export interface Report {
  loaded?: number;
  engine?: string;
  losses?: number[];
  status?: string;
  error?: string;
  before?: string;
  after?: string;
  file?: File;
  isIdle?: boolean;
}

interface Kept {
  state: Uint8Array<ArrayBuffer>;
  losses: number[];
}

const tell = (report: Report) => postMessage(report);
let stopping = new AbortController();
let losses: number[] = [];

async function attempt(work: () => Promise<unknown>) {
  try {
    await work();
  } catch (error) {
    const message = error instanceof Error ? error.message : `${error}`;
    tell(stopping.signal.aborted ? { status: "Stopped." } : { status: "", error: message });
  }
}

function rowsIn(text: string, trainer: Trainer): Row[] {
  const rows = text.split("\n").flatMap((line, index) => {
    try {
      const row = line.trim() ? [JSON.parse(line)] : [];
      if (row.length) trainer.encode(row);
      return row;
    } catch (error) {
      throw new Error(`Line ${index + 1}: ${(error as Error).message.replace(/^Row 1: /, "")}`);
    }
  });
  if (!rows.length) throw new Error("There are no examples. Paste some, or use the lighthouse's.");
  return rows;
}

/** Any row's turn follows from the count of steps, so a reload goes on where it was. */
function batchOf(rows: Row[], step: number, size: number): Row[] {
  const stride = 7919; // A prime, which so visits every row of fewer than that, and mixes them.
  const order = (index: number) => (index * (rows.length % stride ? stride : 1)) % rows.length;
  const count = Math.min(size, rows.length);
  return Array.from({ length: count }, (_, index) => rows[order(step * count + index)] as Row);
}

async function answer(trainer: Trainer, question: string, side: "before" | "after") {
  const { signal } = stopping;
  if (trainer.labels) {
    const [found] = await trainer.predict([question], { signal });
    tell({ [side]: found && `${found.label} (${Math.round(100 * found.score)}%)` });
  } else {
    await trainer.generate(question, {
      maxTokens: 48,
      signal,
      onText: (text) => tell({ [side]: text }),
    });
  }
}

async function serve(trainer: Trainer, untrained: Kept["state"], request: Request) {
  const { signal } = stopping;
  if (request.kind === "train") {
    const rows = rowsIn(request.text, trainer);
    tell({ status: "Training…" });
    for (let done = 1; done <= request.steps; done++) {
      const began = performance.now();
      const batch = batchOf(rows, trainer.steps, request.batch);
      const { loss, tokens } = await trainer.step(batch, { lr: request.lr, signal });
      losses.push(loss);
      await put("training", { state: await trainer.state(), losses } satisfies Kept);
      const speed = Math.round((1000 * tokens) / (performance.now() - began));
      tell({
        losses,
        status: `Step ${done} of ${request.steps}: loss ${loss.toFixed(3)}, ${speed} tokens a second.`,
      });
    }
  } else if (request.kind === "ask") {
    tell({ before: "…", after: trainer.steps ? "…" : "Train it first." });
    const trained = await trainer.state();
    await trainer.restore(untrained);
    await answer(trainer, request.question, "before").finally(() => trainer.restore(trained));
    if (trainer.steps) await answer(trainer, request.question, "after");
  } else if (request.kind === "weights") {
    const name = trainer.adapterConfig ? "adapter_model.safetensors" : "parameters.safetensors";
    tell({ file: new File([await trainer.save()], name) });
  } else if (request.kind === "config") {
    if (!trainer.adapterConfig)
      throw new Error("This bundle trains no LoRA, so it has no configuration.");
    tell({
      file: new File([JSON.stringify(trainer.adapterConfig, null, 2)], "adapter_config.json"),
    });
  } else if (request.kind === "reset") {
    await trainer.restore(untrained);
    await put("training", undefined);
    losses = [];
    tell({ losses, status: "The training is forgotten.", after: "" });
  }
}

async function start() {
  const asked = new URL(location.href).searchParams.get("backend");
  const trainer = await Trainer.load("bundle", {
    backend: asked === "wasm" || asked === "webgpu" ? asked : undefined,
    wasmPaths: new URL("./", location.href).href,
    onProgress: ({ loaded, total }) => tell({ loaded: loaded / total }),
  });
  const threads = `${trainer.threads} thread${trainer.threads === 1 ? "" : "s"}`;
  tell({
    engine: `Running on ${trainer.backend === "webgpu" ? "WebGPU" : `WASM, with ${threads}`}.`,
  });
  const untrained = await trainer.state();
  const kept = await get<Kept>("training");
  await attempt(async () => {
    if (!kept) return;
    await trainer.restore(kept.state);
    losses = kept.losses;
    tell({ losses, status: `Going on after step ${trainer.steps}.` });
  });
  self.onmessage = async ({ data }: MessageEvent<Request>) => {
    if (data.kind === "stop") return stopping.abort();
    stopping = new AbortController();
    await attempt(() => serve(trainer, untrained, data));
    tell({ isIdle: true });
  };
  tell({ isIdle: true });
}

// Two tabs would write over each other's steps.
navigator.locks
  .request("onnxtrain-demo", { signal: AbortSignal.timeout(5000) }, async () => {
    await attempt(start);
    await new Promise(() => {});
  })
  .catch(() =>
    tell({ error: "The page is open in another tab. Close that, and reload this one." }),
  );
