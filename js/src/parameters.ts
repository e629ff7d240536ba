/** The trained weights, their gradients, and AdamW's state. */

import type { Bundle, Bytes } from "./bundle.js";
import { need, OnnxTrainError } from "./errors.js";
import { floats, free, type Runtime, scalar, type Tensor } from "./runtime.js";
import { parse, type Stored, serialize } from "./safetensors.js";

const STATE_VERSION = 1;
const MOMENTS = ["mean", "square"] as const;
/** The most numbers in one call of a flat graph, since WASM's memory never shrinks. */
const CHUNK = 1 << 20;

type Slot = Stored & Record<"gradient" | (typeof MOMENTS)[number], Float32Array>;

export class Parameters {
  steps = 0;
  private readonly slots = new Map<string, Slot>();
  private readonly reached = new Set<string>();

  constructor(
    private readonly bundle: Bundle,
    private readonly runtime: Runtime,
  ) {
    for (const [name, stored] of parse(bundle.file(bundle.manifest.parameters)).tensors) {
      const zeros = () => new Float32Array(stored.data.length);
      this.slots.set(name, { ...stored, gradient: zeros(), mean: zeros(), square: zeros() });
    }
  }

  tensor(name: string): Tensor {
    const { data, dims } = this.slot(name);
    return this.runtime.tensor("float", data, dims);
  }

  clearGradients(): void {
    this.reached.clear();
  }

  async add(name: string, partial: Float32Array): Promise<void> {
    const { gradient } = this.slot(name);
    gradient.set(this.reached.has(name) ? await this.sum(gradient, partial) : partial);
    this.reached.add(name);
  }

  async sum(a: Float32Array, b: Float32Array): Promise<Float32Array> {
    return floats((await this.runtime.run("sum", { a: this.flat(a), b: this.flat(b) })).sum);
  }

  /** Clips the gradients and makes one update. Returns their norm before clipping. */
  async update(lr: number): Promise<number> {
    const { runtime } = this;
    const squares = [];
    for (const [, { gradient }] of this.chunks()) {
      squares.push(scalar((await runtime.run("squares", { x: this.flat(gradient) })).squares));
    }
    const clipped = await runtime.run("clip", { squares: this.flat(Float32Array.from(squares)) });
    if (!Number.isFinite(scalar(clipped.norm))) {
      throw new OnnxTrainError("The gradient is not finite, so nothing was updated. Lower the lr.");
    }
    for (const [name, chunk] of this.chunks()) {
      const rate = lr * (this.bundle.manifest.lr_scales[name] ?? 1);
      const next = await runtime.run("optimizer", {
        learning_rate: runtime.tensor("float", [rate], []),
        step: runtime.tensor("int64", [this.steps + 1], []),
        gradient_scale: need(clipped.gradient_scale, "gradient_scale"),
        parameter: this.flat(chunk.data),
        gradient: this.flat(chunk.gradient),
        "parameter.mean": this.flat(chunk.mean),
        "parameter.square": this.flat(chunk.square),
      });
      chunk.data.set(floats(next["parameter.next"]));
      for (const key of MOMENTS) chunk[key].set(floats(next[`parameter.${key}.next`]));
      free(Object.values(next));
    }
    this.steps += 1;
    return scalar(clipped.norm);
  }

  /** LoRA in PEFT's names and layout, and any other trained weights in their own. */
  trained(): Bytes {
    const { adapter } = this.bundle.manifest;
    const whole = adapter ? (adapter.config.onnxtrain_weights ?? []) : [...this.slots.keys()];
    const tensors = new Map<string, Stored>(whole.map((name) => [name, this.slot(name)]));
    for (const [name, { shape, parts }] of Object.entries(adapter?.tensors ?? {})) {
      const stacked = new Float32Array(shape[0] * shape[1]);
      for (const [part, [top, left]] of Object.entries(parts)) {
        const { data, dims } = this.slot(part);
        const [height = 0, width = 0] = dims;
        for (let row = 0; row < height; row++) {
          stacked.set(data.subarray(row * width, (row + 1) * width), (top + row) * shape[1] + left);
        }
      }
      tensors.set(name, { data: stacked, dims: shape });
    }
    return serialize(tensors, { format: "pt" });
  }

  state(): Bytes {
    const facts = {
      format_version: STATE_VERSION,
      bundle: this.bundle.fingerprint,
      steps: this.steps,
    };
    return serialize(this.everything(), { onnxtrain: JSON.stringify(facts) });
  }

  restore(bytes: Bytes): void {
    const [stored, facts] = readState(bytes);
    if (facts.format_version > STATE_VERSION) {
      throw new OnnxTrainError("A later release stored this state. Upgrade the package onnxtrain.");
    }
    const own = [...this.everything()];
    const fits = own.every(([name, { data }]) => stored.get(name)?.data.length === data.length);
    if (facts.bundle !== this.bundle.fingerprint || !fits) {
      throw new OnnxTrainError("This state belongs to another bundle. Load that one to go on.");
    }
    for (const [name, { data }] of own) data.set(need(stored.get(name), name).data);
    this.steps = facts.steps;
  }

  private everything(): Map<string, Stored> {
    const all = new Map<string, Stored>(this.slots);
    for (const [name, slot] of this.slots) {
      for (const key of MOMENTS) all.set(`${name}/${key}`, { data: slot[key], dims: slot.dims });
    }
    return all;
  }

  private *chunks(): Generator<[string, Omit<Slot, "dims">]> {
    for (const [name, slot] of this.slots) {
      for (let start = 0; start < slot.data.length; start += CHUNK) {
        const cut = (key: keyof Omit<Slot, "dims">) => slot[key].subarray(start, start + CHUNK);
        yield [
          name,
          {
            data: cut("data"),
            gradient: cut("gradient"),
            mean: cut("mean"),
            square: cut("square"),
          },
        ];
      }
    }
  }

  private slot(name: string): Slot {
    return need(this.slots.get(name), `the parameter ${name}`);
  }

  private flat(data: Float32Array): Tensor {
    return this.runtime.tensor("float", data, [data.length]);
  }
}

function readState(bytes: Bytes) {
  try {
    const { tensors, metadata } = parse(bytes);
    const facts: { format_version: number; bundle: string; steps: number } = JSON.parse(
      metadata.onnxtrain ?? "",
    );
    return [tensors, facts] as const;
  } catch (cause) {
    throw new OnnxTrainError("This is damaged, or is no state. Give what state() returned.", {
      cause,
    });
  }
}
