// Usage: node demo/serve.mjs BUNDLE [PORT]. Builds the page, and serves it to this machine alone.

import { createReadStream, readdirSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { pipeline } from "node:stream";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const TYPES = {
  ".html": "text/html; charset=utf-8",
  ".css": "text/css",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};
const HEADERS = {
  // WASM has threads only in a page that is isolated.
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Embedder-Policy": "require-corp",
  "Content-Security-Policy":
    "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src data:",
  "X-Content-Type-Options": "nosniff",
};

const [bundle, port = 8000] = process.argv.slice(2);
const { outputFiles } = await build({
  entryPoints: [here("page.ts"), here("worker.ts")],
  conditions: ["onnxruntime-web-use-extern-wasm"],
  ...{ bundle: true, splitting: true, format: "esm", outdir: "/", write: false },
});
const built = new Map(
  outputFiles.map((file) => [`/${file.path.split(/[/\\]/).at(-1)}`, file.contents]),
);
const files = new Map([
  ["/", here("index.html")],
  ["/page.css", here("page.css")],
  ["/lighthouse.jsonl", here("../../examples/lighthouse.jsonl")],
]);
const runtime = here("../node_modules/onnxruntime-web/dist");
for (const name of readdirSync(runtime))
  if (name.startsWith("ort-wasm")) files.set(`/${name}`, join(runtime, name));
for (const name of readdirSync(bundle))
  files.set(`/bundle/${encodeURIComponent(name)}`, join(bundle, name));

const server = createServer((request, response) => {
  const [path] = request.url.split("?");
  if (!built.has(path) && !files.has(path)) return response.writeHead(404).end();
  const type = TYPES[extname(files.get(path) ?? path)] ?? "application/octet-stream";
  response.writeHead(200, { ...HEADERS, "Content-Type": type });
  return built.has(path)
    ? response.end(built.get(path))
    : pipeline(createReadStream(files.get(path)), response, () => {});
});
server.listen(Number(port), "127.0.0.1", () =>
  console.log(`Open http://127.0.0.1:${server.address().port}/`),
);
