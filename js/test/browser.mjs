// The demo's server and a headless Chromium, both of this process.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

const SOFTWARE_GPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

export async function open(bundle, query = "") {
  const script = fileURLToPath(new URL("../demo/serve.mjs", import.meta.url));
  const server = spawn(process.execPath, [script, bundle, "0"], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  const origin = /http\S+/.exec(await once(server.stdout, "data"))[0];
  const executablePath = process.env.CHROMIUM ?? `${execFileSync("which", ["chromium"])}`.trim();
  const browser = await chromium.launch({
    executablePath,
    args: ["--disable-quic", ...SOFTWARE_GPU],
  });
  const context = await browser.newContext();
  const [page, requests, faults] = [await context.newPage(), [], []];
  context.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => faults.push(error));
  page.setDefaultTimeout(90_000);
  await page.goto(origin + query);
  const idle = () => page.waitForSelector('#train[aria-disabled="false"]');
  const press = async (id) => {
    await page.press(id, "Enter");
    await idle();
  };
  const losses = () =>
    page.evaluate(async () => {
      const settled = (request) =>
        new Promise((resolve) =>
          request.addEventListener("success", () => resolve(request.result)),
        );
      const database = await settled(indexedDB.open("onnxtrain-demo"));
      return (await settled(database.transaction("kept").objectStore("kept").get("training")))
        ?.losses;
    });
  const close = async () => {
    await browser.close();
    server.kill();
  };
  return { page, origin, requests, faults, idle, press, losses, close };
}
