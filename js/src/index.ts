/** Train what `onnxtrain bundle` wrote, in a browser or in Node. */

import { count, feedOf, MOST_TOKENS, microBatches } from "./batches.js";
import { Bundle, type Bytes, type OnProgress } from "./bundle.js";
import type { Message } from "./chat.js";
import { explained, need, OnnxTrainError } from "./errors.js";
import { Parameters } from "./parameters.js";
import { Program, pause } from "./program.js";
import { type Encoded, Reader, type Row } from "./rows.js";
import {
  type Backend,
  floats,
  Runtime,
  type RuntimeOptions,
  scalar,
  type Tensors,
} from "./runtime.js";

export type { Backend, Encoded, Message, Row };
export { OnnxTrainError };

export interface LoadOptions extends RuntimeOptions {
  /** Called as the files arrive, with counts of bytes. */
  onProgress?: OnProgress;
}

export interface Stoppable {
  /** Stops the call between two layers or tokens. A step that is stopped changes nothing. */
  signal?: AbortSignal;
}

/** Calls may overlap. They run one after another. */
export class Trainer {
  readonly #bundle: Bundle;
  readonly #runtime: Runtime;
  readonly #reader: Reader;
  readonly #parameters: Parameters;
  readonly #program: Program;
  #queue: Promise<unknown> = Promise.resolve();

  private constructor(bundle: Bundle, runtime: Runtime) {
    this.#bundle = bundle;
    this.#runtime = runtime;
    this.#reader = new Reader(bundle);
    this.#parameters = new Parameters(bundle, runtime);
    this.#program = new Program(bundle, runtime, this.#parameters);
  }

  /** `bundle` is the folder's URL or, in Node, its path. */
  static async load(bundle: string | URL, options: LoadOptions = {}): Promise<Trainer> {
    try {
      const files = await Bundle.load(bundle, options.onProgress);
      const runtime = await Runtime.start(files, options);
      for (const name of Object.keys(files.manifest.graphs)) {
        if (name !== "generate") await runtime.load(name); // That one copies all the weights.
      }
      return new Trainer(files, runtime);
    } catch (error) {
      throw explained(error);
    }
  }

  get backend(): Backend {
    return this.#runtime.backend;
  }

  /** WASM's. A page has more than one only if it is cross-origin isolated. */
  get threads(): number {
    return this.#runtime.threads;
  }

  /** A classifier's, and null for a language model. */
  get labels(): readonly string[] | null {
    return this.#bundle.manifest.reading.labels ?? null;
  }

  /** The updates so far. */
  get steps(): number {
    return this.#parameters.steps;
  }

  /** The contents of `adapter_config.json`, or null if the bundle trains no LoRA. */
  get adapterConfig(): Record<string, unknown> | null {
    return structuredClone(this.#bundle.manifest.adapter?.config ?? null);
  }

  /** The tokens that the rows would train on. It throws for a row that `step` would refuse. */
  encode(rows: readonly Row[]): Encoded[] {
    return this.#reader.rows(rows);
  }

  /** One update of AdamW on the rows' mean loss, with the gradient clipped to a norm of 1. */
  step(rows: readonly Row[], { lr, signal }: { lr?: number } & Stoppable = {}) {
    return this.#inTurn(async () => {
      const rate = lr ?? this.#bundle.manifest.lr;
      if (!(Number.isFinite(rate) && rate >= 0))
        throw new OnnxTrainError(`lr must be zero or more, not ${rate}.`);
      const encoded = this.encode(rows);
      let loss = 0;
      const weight = 1 / count(encoded);
      this.#parameters.clearGradients();
      for (const [part, feed] of this.#microBatches(encoded)) {
        const isLong = part.some((row) => row.ids.length > MOST_TOKENS);
        loss += weight * (await this.#program.accumulate(feed, weight, isLong, signal));
      }
      const gradNorm = await this.#parameters.update(rate);
      const tokens = encoded.reduce((sum, row) => sum + row.ids.length, 0);
      return { step: this.steps, loss, gradNorm, tokens };
    });
  }

  /** The mean loss, and a classifier's accuracy. */
  evaluate(rows: readonly Row[], { signal }: Stoppable = {}) {
    return this.#inTurn(async (): Promise<{ loss: number; accuracy?: number }> => {
      const encoded = this.encode(rows);
      const { loss, answers } = await this.#score(encoded, signal);
      const right = encoded.filter((row) => answers.get(row)?.index === row.label).length;
      return { loss: loss / count(encoded), ...(this.labels && { accuracy: right / rows.length }) };
    });
  }

  /** A classifier's label for each text, with its probability. */
  predict(rows: readonly (string | { text: string })[], { signal }: Stoppable = {}) {
    return this.#inTurn(async () => {
      const { labels } = this;
      if (!labels) throw new OnnxTrainError("This is a language model. Call generate.");
      const encoded = this.#reader.texts(rows);
      const { answers } = await this.#score(encoded, signal);
      return encoded.map((row) => {
        const { index, score } = need(answers.get(row), "an answer");
        return { label: need(labels[index], "a label"), score };
      });
    });
  }

  /** A language model's likeliest answer. `onText` gets all of it so far, after each token. */
  generate(
    prompt: string | Message[],
    options: { maxTokens?: number; onText?: (text: string) => void } & Stoppable = {},
  ): Promise<string> {
    return this.#inTurn(async () => {
      if (this.labels) throw new OnnxTrainError("This is a classifier. Call predict.");
      const { batching, reading } = this.#bundle.manifest;
      const { inputs, outputs } = this.#runtime.graph("generate");
      const ids = this.#reader.prompt(prompt);
      const start = ids.length;
      const end = Math.min(start + (options.maxTokens ?? 64), batching.context_length ?? Infinity);
      let caches: Tensors = {};
      while (ids.length < end) {
        await pause(options.signal);
        // Past a switch of rotary tables, the cached keys were rotated by the wrong ones.
        if (batching.switch_lengths?.includes(ids.length - 1)) caches = {};
        const cached = Object.keys(caches).length ? ids.length - 1 : 0;
        const feed = feedOf(this.#runtime, batching, [{ ids }], cached);
        const feeds = inputs.map((port) => [
          port.name,
          port.role === "parameter"
            ? this.#parameters.tensor(port.name)
            : (caches[port.name] ?? feed(port)),
        ]);
        const results = await this.#runtime.run("generate", Object.fromEntries(feeds));
        for (const { name, of } of outputs) if (of) caches[of] = need(results[name], name);
        if (reading.stop_ids?.includes(scalar(results.token))) break;
        ids.push(scalar(results.token));
        options.onText?.(this.#reader.decode(ids.slice(start)));
      }
      return this.#reader.decode(ids.slice(start));
    });
  }

  /** What has been trained, as safetensors: for LoRA, the `adapter_model.safetensors` of PEFT. */
  save(): Promise<Bytes> {
    return this.#inTurn(async () => this.#parameters.trained());
  }

  /** All that training has changed. After `restore`, steps go on as they would have. */
  state(): Promise<Bytes> {
    return this.#inTurn(async () => this.#parameters.state());
  }

  restore(state: Bytes): Promise<void> {
    return this.#inTurn(async () => this.#parameters.restore(state));
  }

  /** Frees the sessions, which the collector of garbage cannot. */
  release(): Promise<void> {
    return this.#inTurn(() => this.#runtime.release());
  }

  async #score(rows: Encoded[], signal?: AbortSignal) {
    const answers = new Map<Encoded, { index: number; score: number }>();
    let loss = 0;
    for (const [part, feed] of this.#microBatches(rows)) {
      const { values } = await this.#program.forward(feed, false, signal);
      loss += scalar(values.loss);
      if (!this.labels) continue;
      const { classes, scores } = await this.#runtime.run("answer", {
        logits: need(values.logits, "logits"),
      });
      for (const [at, row] of part.entries()) {
        answers.set(row, { index: Number(floats(classes)[at]), score: Number(floats(scores)[at]) });
      }
    }
    return { loss, answers };
  }

  #microBatches(rows: Encoded[]) {
    const { batching } = this.#bundle.manifest;
    return microBatches(rows, batching).map(
      (part) => [part, feedOf(this.#runtime, batching, part)] as const,
    );
  }

  #inTurn<Result>(work: () => Promise<Result>): Promise<Result> {
    const result = this.#queue.then(work).catch((error) => Promise.reject(explained(error)));
    this.#queue = result.catch(() => {});
    return result;
  }
}
