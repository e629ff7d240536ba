// Usage: web_trainer.mjs BUNDLE ROWS STEPS THREADS. Prints a line of JSON for each step.

import { readFileSync } from "node:fs";
import { Trainer } from "onnxtrain";

const [bundle, file, steps, threads] = process.argv.slice(2);
const rows = readFileSync(file, "utf8").trim().split("\n").map(JSON.parse);
const trainer = await Trainer.load(bundle, { threads: Number(threads) });
for (let step = 0; step < steps; step++) {
  const began = performance.now();
  const result = await trainer.step(rows.slice(2 * step, 2 * step + 2));
  const seconds = (performance.now() - began) / 1000;
  console.log(JSON.stringify({ ...result, seconds, peak: 1024 * process.resourceUsage().maxRSS }));
}
