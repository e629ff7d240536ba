/** The schedule: forward stage by stage, the loss last, and backward in reverse. */

import type { Bundle } from "./bundle.js";
import { need } from "./errors.js";
import type { Port, Stage } from "./manifest.js";
import type { Parameters } from "./parameters.js";
import { floats, free, type Runtime, scalar, type Tensor, type Tensors } from "./runtime.js";

/** Makes one of the model's inputs, in the type that the graph wants. */
export type Feed = (port: Port) => Tensor;

export class Program {
  constructor(
    private readonly bundle: Bundle,
    private readonly runtime: Runtime,
    private readonly parameters: Parameters,
  ) {}

  /** Every value that a stage gives to a later one, and with `saves` what each stage has saved. */
  async forward(feed: Feed, saves: boolean, signal?: AbortSignal) {
    const values: Tensors = {};
    const tape: Tensors[] = [];
    for (const stage of this.bundle.manifest.schedule) {
      await pause(signal);
      const seen = await this.stageForward(stage, values, feed);
      tape.push(saves && stage.backward ? this.savedOf(stage.backward, seen) : {});
    }
    return { values, tape };
  }

  /** Adds `weight` times the loss's gradient to the parameters'. Returns the summed loss. */
  async accumulate(feed: Feed, weight: number, recomputes: boolean, signal?: AbortSignal) {
    const { values, tape } = await this.forward(feed, !recomputes, signal);
    const pending = new Map([["loss", this.runtime.tensor("float", [weight], [])]]);
    for (const stage of this.bundle.manifest.schedule.toReversed()) {
      const saved = tape.pop();
      if (!stage.backward) continue;
      await pause(signal);
      const kept = recomputes ? await this.stageForward(stage, values, feed) : saved;
      const { inputs, outputs } = this.runtime.graph(stage.backward);
      const feeds: Tensors = {};
      for (const { name, role, of } of inputs) {
        const own = stage.names[of ?? name] ?? of ?? name;
        const given = role === "output_gradient" ? pending.get(own) : kept?.[name];
        feeds[name] = need(this.stored(role, own) ?? given, own);
        if (role === "output_gradient") pending.delete(own);
      }
      const results = await this.runtime.run(stage.backward, feeds);
      for (const { name, role, of = "" } of outputs) {
        const [own, partial] = [stage.names[of] ?? of, need(results[name], name)];
        if (role === "gradient") await this.parameters.add(own, floats(partial));
        else pending.set(own, await this.added(pending.get(own), partial));
      }
      const made = this.runtime.graph(stage.forward).outputs;
      free([
        ...made.flatMap(({ name, role }) => (role === "saved" && kept?.[name]) || []),
        ...outputs.flatMap(({ name, role }) => (role === "gradient" && results[name]) || []),
      ]);
    }
    return scalar(values.loss);
  }

  /** Adds the stage's outputs to `values`, and returns all that its graph took and gave. */
  private async stageForward(stage: Stage, values: Tensors, feed: Feed): Promise<Tensors> {
    const { inputs, outputs } = this.runtime.graph(stage.forward);
    const feeds: Tensors = {};
    for (const port of inputs) {
      const name = stage.names[port.name] ?? port.name;
      feeds[port.name] = this.stored(port.role, name) ?? values[name] ?? feed({ ...port, name });
    }
    const results = await this.runtime.run(stage.forward, feeds);
    for (const { name, role } of outputs) {
      if (role === "output") values[stage.names[name] ?? name] = need(results[name], name);
    }
    return { ...feeds, ...results };
  }

  private savedOf(backward: string, seen: Tensors): Tensors {
    const names = new Set(this.runtime.graph(backward).inputs.map((port) => port.name));
    return Object.fromEntries(Object.entries(seen).filter(([name]) => names.has(name)));
  }

  private stored(role: string, name: string): Tensor | undefined {
    const weight = this.bundle.manifest.weights[name];
    if (!weight) return role === "parameter" ? this.parameters.tensor(name) : undefined;
    const bytes = this.bundle
      .file("weights.data")
      .subarray(weight.offset)
      .subarray(0, weight.bytes);
    return this.runtime.tensor(weight.type, bytes, weight.shape);
  }

  private async added(total: Tensor | undefined, partial: Tensor): Promise<Tensor> {
    if (!total) return partial;
    const sum = await this.parameters.sum(floats(total), floats(partial));
    return this.runtime.tensor("float", sum, partial.dims);
  }
}

/** WASM never gives way by itself, so a request to stop would not be heard. */
export async function pause(signal?: AbortSignal): Promise<void> {
  if (!signal) return;
  await new Promise((resume) => {
    const { port1, port2 } = new MessageChannel(); // A hidden tab slows timers, and not these.
    port1.onmessage = () => resume(port1.close());
    port2.postMessage(null);
  });
  signal.throwIfAborted();
}
