// Run by tests/export/test_bundles.py, which writes the FIXTURES.

import assert from "node:assert/strict";
import { cpSync, readFileSync, truncateSync } from "node:fs";
import { test } from "node:test";
import { open } from "./browser.mjs";
import { assertClose, caseOf, scratch } from "./cases.mjs";

const llama = caseOf("llama");
const lines = (rows) => rows.map((row) => JSON.stringify(row)).join("\n");

async function train({ page, press }, steps) {
  await page.fill("#steps", `${steps}`);
  await page.fill("#lr", `${llama.lr}`);
  await press("#train");
}

test("the page trains by keyboard, survives a reload, and keeps to itself", async (t) => {
  const site = await open(llama.bundle);
  t.after(site.close);
  const { page, press } = site;
  await page.setViewportSize({ width: 320, height: 640 });
  await site.idle();
  assert.match(await page.textContent("#engine"), /WASM, with [2-8] threads/);

  await page.fill("#rows", `${lines(llama.rows)}\n\n{"<img src=x>": 1}`);
  await press("#train");
  assert.match(await page.textContent("#error"), /^Line 6: it has <img src=x>/);
  assert.equal(await page.locator("img").count(), 0);

  await page.fill("#rows", lines(llama.rows));
  await train(site, 2);
  await page.reload();
  await site.idle();
  assert.equal(await page.textContent("#status"), "Going on after step 2.");
  await train(site, 1);
  assertClose(await site.losses(), llama.losses);

  await page.fill("#steps", "100000");
  await page.press("#train", "Enter");
  await page.waitForFunction(() =>
    /^Step [1-9]\d/.test(document.getElementById("status").textContent),
  );
  await press("#stop");
  assert.equal(await page.textContent("#status"), "Stopped.");
  await press("#ask");
  assert.notEqual(await page.textContent("#before"), await page.textContent("#after"));

  const [download] = await Promise.all([page.waitForEvent("download"), press("#config")]);
  assert.equal(JSON.parse(readFileSync(await download.path())).peft_type, "LORA");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  assert.deepEqual(
    site.requests.filter((url) => !url.replace("blob:", "").startsWith(site.origin)),
    [],
  );
  assert.deepEqual(site.faults, []);
});

test("WebGPU gives the command's losses", async (t) => {
  const site = await open(llama.bundle, "?backend=webgpu");
  t.after(site.close);
  await site.idle();
  assert.match(await site.page.textContent("#engine"), /WebGPU/);
  await site.page.fill("#rows", lines(llama.rows));
  await train(site, 3);
  assert.equal(await site.page.textContent("#error"), "");
  assertClose(await site.losses(), llama.losses);
});

test("the page names a file that is cut short", async (t) => {
  const bundle = scratch();
  cpSync(llama.bundle, bundle, { recursive: true });
  truncateSync(`${bundle}/weights.data`, 100);
  const site = await open(bundle);
  t.after(site.close);
  await site.page.waitForSelector("#error:has-text('weights.data in bundle is cut short')");
});
