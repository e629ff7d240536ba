/** The bundle's graphs as sessions of onnxruntime-web. */

import type * as Ort from "onnxruntime-web";
import { type Bundle, inNode } from "./bundle.js";
import { need, OnnxTrainError } from "./errors.js";

export type Tensor = Ort.Tensor;
export type Tensors = Record<string, Tensor>;
export type Backend = "webgpu" | "wasm";

export interface RuntimeOptions {
  /** The default is WebGPU where there is a real GPU, and otherwise WASM. */
  backend?: Backend;
  /** Of WASM. The first trainer of a page or a process sets them for all. */
  threads?: number;
  /** The folder that serves onnxruntime-web's `.wasm` files, if a bundler has moved them. */
  wasmPaths?: string;
}

interface Gpu {
  requestAdapter(): Promise<{ info: { isFallbackAdapter?: boolean } } | null>;
}

const ARRAYS = {
  float32: Float32Array,
  float16: Uint16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int8: Int8Array,
  int4: Int8Array,
  uint8: Uint8Array,
  uint4: Uint8Array,
  bool: Uint8Array,
};
const MOST_THREADS = 8;

export class Runtime {
  private readonly sessions = new Map<string, Ort.InferenceSession>();

  private constructor(
    private readonly ort: typeof Ort,
    private readonly bundle: Bundle,
    readonly backend: Backend,
  ) {}

  static async start(bundle: Bundle, options: RuntimeOptions): Promise<Runtime> {
    const gpu = options.backend === "wasm" ? null : (globalThis.navigator as { gpu?: Gpu })?.gpu;
    const adapter = await gpu?.requestAdapter();
    if (options.backend === "webgpu" && !adapter) {
      throw new OnnxTrainError('There is no WebGPU here. Use the backend "wasm".');
    }
    const backend =
      options.backend ?? (adapter && !adapter.info.isFallbackAdapter ? "webgpu" : "wasm");
    const ort = inNode
      ? await import("onnxruntime-web")
      : await (backend === "wasm"
          ? import("onnxruntime-web/wasm")
          : import("onnxruntime-web/webgpu"));
    const cores = inNode
      ? (await import("node:os")).availableParallelism()
      : navigator.hardwareConcurrency;
    const canShare = inNode || crossOriginIsolated;
    ort.env.wasm.numThreads ??= canShare ? (options.threads ?? Math.min(cores, MOST_THREADS)) : 1;
    ort.env.wasm.wasmPaths ??= options.wasmPaths;
    ort.env.logLevel = "error";
    return new Runtime(ort, bundle, backend);
  }

  get threads(): number {
    return this.ort.env.wasm.numThreads ?? 1;
  }

  async load(name: string): Promise<Ort.InferenceSession> {
    const { bundle } = this;
    const loaded = this.sessions.get(name);
    if (loaded) return loaded;
    const isWhole = name === "generate";
    const session = await this.ort.InferenceSession.create(bundle.file(this.graph(name).file), {
      // The update reads a few numbers back for each call, which would leave a GPU waiting.
      executionProviders: [/^(forward|backward|generate)/.test(name) ? this.backend : "wasm"],
      // The optimizer would undo recomputation, and hold dequantized weights at full size.
      graphOptimizationLevel: "disabled",
      logSeverityLevel: 3,
      externalData: isWhole ? [{ path: "weights.data", data: bundle.file("weights.data") }] : [],
    });
    this.sessions.set(name, session);
    return session;
  }

  graph(name: string) {
    return need(this.bundle.manifest.graphs[name], `the graph ${name}`);
  }

  async run(name: string, feeds: Tensors): Promise<Tensors> {
    return (await this.load(name)).run(feeds);
  }

  /** From numbers, or from an array of the right kind, which it shares. */
  tensor(
    type: string,
    values: readonly number[] | ArrayBufferView,
    dims: readonly number[],
  ): Tensor {
    const name = (type === "float" ? "float32" : type) as keyof typeof ARRAYS;
    const Kind = need(ARRAYS[name], `a type for ${type}`) as Float32ArrayConstructor;
    const data = ArrayBuffer.isView(values)
      ? new Kind(values.buffer, values.byteOffset, values.byteLength / Kind.BYTES_PER_ELEMENT)
      : Kind.from(name === "int64" ? (values.map(BigInt) as never) : values);
    return new this.ort.Tensor(name as "float32", data, dims);
  }

  async release(): Promise<void> {
    for (const session of this.sessions.values()) await session.release();
    this.sessions.clear();
  }
}

export function floats(tensor: Tensor | undefined): Float32Array {
  return need(tensor, "an output").data as Float32Array;
}

export function scalar(tensor: Tensor | undefined): number {
  return Number(floats(tensor)[0]);
}

/** What is transferred to a closed port is freed at once. */
const drain = new MessageChannel().port1;
drain.close();

/** Frees a graph's results now. Left to the collector, one step's would lie beside the next's. */
export function free(results: (Tensor | undefined)[]): void {
  drain.postMessage(
    null,
    results.map((each) => floats(each).buffer as ArrayBuffer),
  );
}
