/** Fetching a bundle's files, and checking each against the manifest. */

import { need, OnnxTrainError } from "./errors.js";
import { FORMAT_VERSION, type Manifest } from "./manifest.js";

export type Bytes = Uint8Array<ArrayBuffer>;
export type OnProgress = (progress: { loaded: number; total: number }) => void;

export const inNode = typeof process === "object" && Boolean(process.versions?.node);
const KEYS = ["files", "graphs", "weights", "reading", "batching", "lr_scales"] as const;

export class Bundle {
  private constructor(
    readonly manifest: Manifest,
    /** The same for equal bundles, and for no others. */
    readonly fingerprint: string,
    private readonly files: Map<string, Bytes>,
  ) {}

  static async load(place: string | URL, onProgress?: OnProgress): Promise<Bundle> {
    const described = await read(place, "manifest.json");
    const manifest = parsed(described, place);
    const total = Object.values(manifest.files).reduce((sum, file) => sum + file.bytes, 0);
    const files = new Map<string, Bytes>();
    let loaded = 0;
    for (const [name, { bytes, sha256 }] of Object.entries(manifest.files)) {
      const contents = await read(place, name, (count) => {
        loaded += count;
        onProgress?.({ loaded, total });
      });
      if (contents.length !== bytes || (await digest(contents)) !== sha256) {
        const fault = contents.length < bytes ? "is cut short" : "is not as it was written";
        throw new OnnxTrainError(`${name} in ${place} ${fault}. Copy the whole bundle again.`);
      }
      files.set(name, contents);
    }
    return new Bundle(manifest, await digest(described), files);
  }

  file(name: string): Bytes {
    return need(this.files.get(name), name);
  }
}

function parsed(bytes: Bytes, place: string | URL): Manifest {
  let manifest: Manifest | undefined;
  try {
    manifest = JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    // Servers answer a wrong address with a page, which is then no manifest.
  }
  if (manifest && manifest.format_version > FORMAT_VERSION) {
    throw new OnnxTrainError(
      `${place} has format version ${manifest.format_version}, and this release reads up to ` +
        `${FORMAT_VERSION}. Upgrade the package onnxtrain.`,
    );
  }
  if (!manifest?.schedule || !KEYS.every((key) => manifest[key])) {
    throw new OnnxTrainError(
      `manifest.json in ${place} is damaged, or is not a bundle's. ` +
        "Give the --output of onnxtrain bundle.",
    );
  }
  return manifest;
}

async function read(place: string | URL, name: string, note = (_: number) => {}): Promise<Bytes> {
  if (/[/\\]/.test(name)) throw new OnnxTrainError(`${name} lies outside the bundle ${place}.`);
  const folder = `${place}`.replace(/\/?$/, "/");
  try {
    if (inNode && !/^https?:/.test(folder)) {
      const { readFile } = await import("node:fs/promises");
      const file = await readFile(/^file:/.test(folder) ? new URL(name, folder) : folder + name);
      note(file.length);
      return new Uint8Array(file.buffer, file.byteOffset, file.length);
    }
    const response = await fetch(folder + encodeURIComponent(name), { cache: "no-cache" });
    if (!response.ok || !response.body) throw new Error(`HTTP ${response.status}`);
    const counter = new TransformStream<Bytes, Bytes>({
      transform(chunk, stream) {
        note(chunk.length);
        stream.enqueue(chunk);
      },
    });
    return new Uint8Array(await new Response(response.body.pipeThrough(counter)).arrayBuffer());
  } catch (cause) {
    if (cause instanceof RangeError) throw cause;
    const remedy = "Check the place, and that the whole bundle is there.";
    throw new OnnxTrainError(`${folder}${name} cannot be read (${cause}). ${remedy}`, { cause });
  }
}

async function digest(bytes: Bytes): Promise<string> {
  if (!crypto.subtle) throw new OnnxTrainError("Serve the page over HTTPS, or from localhost.");
  const sum = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(sum, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
