import assert from "node:assert/strict";
import { mkdtempSync, readFileSync } from "node:fs";

const { FIXTURES } = process.env;

/** A bundle, some rows, and what the command made of them. */
export function caseOf(name) {
  const folder = `${FIXTURES}/${name}`;
  return { folder, bundle: `${folder}/bundle`, ...JSON.parse(readFileSync(`${folder}/case.json`)) };
}

export const scratch = () => mkdtempSync(`${FIXTURES}/scratch-`);

export function assertClose(found, expected) {
  assert.equal(found.length, expected.length);
  assert.ok(
    found.every((each, at) => Math.abs(each / expected[at] - 1) < 1e-4),
    `${found} is not ${expected}`,
  );
}
