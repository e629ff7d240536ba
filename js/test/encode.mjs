// Reads [{ bundle, reading, rows }] and prints each row's tokens, or null where it is refused.

import { readFileSync } from "node:fs";
import { Bundle } from "../dist/bundle.js";
import { OnnxTrainError } from "../dist/errors.js";
import { Reader } from "../dist/rows.js";

const results = [];
for (const { bundle, reading, rows } of JSON.parse(readFileSync(0))) {
  const files = await Bundle.load(bundle);
  Object.assign(files.manifest.reading, reading);
  files.manifest.max_length = Infinity;
  const reader = new Reader(files);
  const read = (row) => {
    try {
      return reader.rows([row])[0];
    } catch (error) {
      if (error instanceof OnnxTrainError) return null;
      throw error;
    }
  };
  results.push(rows.map(read));
}
console.log(JSON.stringify(results));
