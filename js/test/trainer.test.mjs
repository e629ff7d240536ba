// Run by tests/export/test_bundles.py, which writes the FIXTURES, and reads what is saved here.

import assert from "node:assert/strict";
import { cpSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { OnnxTrainError, Trainer } from "onnxtrain";
import { explained } from "../dist/errors.js";
import { assertClose, caseOf, scratch } from "./cases.mjs";

const llama = caseOf("llama");
const names = readdirSync(process.env.FIXTURES).filter((name) => !name.startsWith("scratch"));

for (const name of names) {
  test(`${name} trains as the command does`, async () => {
    const { folder, bundle, rows, lr, losses, loss, prompt, answer } = caseOf(name);
    const trainer = await Trainer.load(bundle);
    const steps = await Promise.all(losses.map(() => trainer.step(rows, { lr })));
    assertClose(
      steps.map((step) => step.loss),
      losses,
    );
    assertClose([(await trainer.evaluate(rows)).loss], [loss]);
    if (trainer.labels) assert.equal((await trainer.predict([prompt]))[0].label, answer);
    else assert.equal(await trainer.generate(prompt, { maxTokens: 6 }), answer);
    mkdirSync(`${folder}/saved`, { recursive: true });
    writeFileSync(`${folder}/saved/adapter_model.safetensors`, await trainer.save());
    writeFileSync(`${folder}/saved/adapter_config.json`, JSON.stringify(trainer.adapterConfig));
    await trainer.release();
  });
}

test("a restored state goes on exactly, and a stopped step changes nothing", async () => {
  const progress = [];
  const first = await Trainer.load(llama.bundle, { onProgress: (each) => progress.push(each) });
  assert.equal(progress.at(-1).loaded, progress.at(-1).total);
  const second = await Trainer.load(llama.bundle);
  await first.step(llama.rows);
  await second.restore(Buffer.concat([Buffer.of(0), await first.state()]).subarray(1));
  const stopping = new AbortController();
  const stopped = second.step(llama.rows, { signal: stopping.signal });
  setImmediate(() => stopping.abort());
  await assert.rejects(stopped, { name: "AbortError" });
  assert.deepEqual(await second.step(llama.rows), await first.step(llama.rows));
  assert.deepEqual(await second.state(), await first.state());
  await assert.rejects(second.restore((await first.state()).slice(0, -9)), /damaged/);
  const other = await Trainer.load(caseOf("classifier").bundle);
  await assert.rejects(second.restore(await other.state()), /another bundle/);
  await assert.rejects(other.step([{ text: "sky", label: "pink" }]), /Row 1: .*blue, green, red/);
});

test("a bundle and a state that a release has stored go on", async () => {
  const stored = new URL("../../tests/fixtures/formats-2/", import.meta.url);
  const read = (name) => readFileSync(new URL(name, stored));
  const { rows, lr, losses } = JSON.parse(read("bundle.json"));
  const trainer = await Trainer.load(new URL("bundle", stored));
  await trainer.restore(read("after-2-steps.safetensors"));
  const steps = [await trainer.step(rows, { lr }), await trainer.step(rows, { lr })];
  assertClose(
    steps.map((step) => step.loss),
    losses.slice(2),
  );
});

test("a row that cannot be read is named", async () => {
  const trainer = await Trainer.load(llama.bundle);
  const asked = { role: "user", content: "a" };
  for (const [row, message] of [
    [{ question: "a", answer: "b" }, /it has question, answer/],
    [{ messages: [asked] }, /no answer/],
    [{ messages: [asked, { role: "assistant", content: "b", weight: 0 }] }, /"role".*alone/],
    [{ prompt: "a", completion: "<think>b</think>c" }, /only Python/],
    [{ text: "red ".repeat(3000) }, /tokens, and the most is/],
    [{ text: "half \ud83d" }, /U\+d83d/],
    [null, /empty/],
  ]) {
    await assert.rejects(
      trainer.step([llama.rows[0], row]),
      new RegExp(`Row 2: .*${message.source}`),
    );
  }
  await assert.rejects(trainer.step([]), /one row or more/);
  await assert.rejects(trainer.step(llama.rows, { lr: Number.NaN }), /lr must be/);
  assert.equal(trainer.steps, 0);
});

test("a damaged, partial or newer bundle is an error that says so", async () => {
  const edit = (change) => (file) => writeFileSync(file, change(readFileSync(file)));
  for (const [name, damage, message] of [
    [
      "weights.data",
      edit((bytes) => bytes.fill(7, 90, 99)),
      /weights.data .* not as it was written/,
    ],
    ["tokenizer.json", rmSync, /tokenizer.json cannot be read/],
    ["manifest.json", edit(() => "<html>"), /is not a bundle's/],
    ["manifest.json", edit(() => '{"format_version": 3}'), /version 3.*Upgrade/],
    [
      "manifest.json",
      edit((text) => `${text}`.replace(/("ids": \[\s*)\d+/, "$19")),
      /otherwise than Python/,
    ],
  ]) {
    const bundle = scratch();
    cpSync(llama.bundle, bundle, { recursive: true });
    damage(`${bundle}/${name}`);
    await assert.rejects(Trainer.load(bundle), message);
  }
});

test("the words for too little memory become one message", () => {
  for (const words of ["Array buffer allocation failed", "ERROR_MESSAGE: std::bad_alloc"]) {
    const error = explained(new Error(words));
    assert.ok(error instanceof OnnxTrainError && /too little memory/.test(error.message));
  }
});
