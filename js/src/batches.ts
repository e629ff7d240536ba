/** Which rows run together, and the inputs that the graphs take for them. */

import { need } from "./errors.js";
import type { Manifest } from "./manifest.js";
import type { Feed } from "./program.js";
import type { Encoded } from "./rows.js";
import type { Runtime } from "./runtime.js";

/** With its padding. A longer row goes alone, and its stages are recomputed. */
export const MOST_TOKENS = 320;

type Input = [values: number[], dims: number[]];

/** Rows of like length go together. */
export function microBatches(rows: Encoded[], { one_row }: Manifest["batching"]): Encoded[][] {
  const parts: Encoded[][] = [];
  for (const row of rows.toSorted((a, b) => a.ids.length - b.ids.length)) {
    const last = parts.at(-1);
    if (last && !one_row && (last.length + 1) * row.ids.length <= MOST_TOKENS) last.push(row);
    else parts.push([row]);
  }
  return parts;
}

/** How many terms the rows add to the loss. */
export function count(rows: Encoded[]): number {
  return rows.reduce((sum, row) => sum + (row.supervised?.filter(Boolean).length ?? 1), 0);
}

/** For right-padded rows, or for the rest of one row of which so many tokens are `cached`. */
export function feedOf(
  runtime: Runtime,
  batching: Manifest["batching"],
  rows: Encoded[],
  cached = 0,
): Feed {
  const sequences = rows.map(({ ids, supervised }) => {
    // Nothing from the last label on is read, unless a row's length picks its rotary tables.
    const isCut = supervised && !batching.switch_lengths?.length;
    return ids.slice(cached, isCut ? supervised.lastIndexOf(true) : undefined);
  });
  const length = Math.max(...sequences.map((ids) => ids.length));
  const grid = (value: (ids: number[], place: number) => number, width = length): Input => [
    sequences.flatMap((ids) => Array.from({ length: width }, (_, place) => value(ids, place))),
    [rows.length, width],
  ];
  const { tokens, maps } = mapTokens(sequences, length, batching.shares_prefixes);
  const terms = rows.flatMap(({ ids, supervised, label = 0 }, row) =>
    supervised
      ? ids.flatMap((id, at) => (supervised[at] ? [[tokens[row * length + at - 1] ?? 0, id]] : []))
      : [[row, label]],
  );
  const column = (index: number) => terms.map((term) => term[index] ?? 0);
  const inputs: Record<string, Input> = {
    ...maps,
    input_ids: grid((ids, place) => ids[place] ?? batching.pad_id ?? 0),
    attention_mask: grid((ids, place) => Number(place < cached + ids.length), cached + length),
    position_ids: grid((_, place) => cached + place),
    token_type_ids: grid(() => 0),
    use_cache_branch: [[Number(cached > 0)], [1]],
    "loss/places": [column(0), batching.caches ? [terms.length] : [terms.length, 1]],
    "loss/labels": [column(1), [terms.length]],
    "loss/weights": [terms.map(() => 1), [terms.length]],
    "loss/smoothing": [[0], []],
  };
  return ({ name, type, shape }) => {
    const cache = batching.caches?.[name];
    if (cache) {
      const size = cache.reduce((product, each) => product * each, rows.length);
      return runtime.tensor(type, new Array(size).fill(0), [rows.length, ...cache]);
    }
    const [values, dims] = need(inputs[name], `a way to feed ${name}`);
    const hasAxes = name === "position_ids" && shape?.length === 3; // They are equal for text.
    return runtime.tensor(
      type,
      hasAxes ? values.concat(values, values) : values,
      hasAxes ? [3, ...dims] : dims,
    );
  };
}

/** The layers compute each distinct token once. These say where each stands in the padded rows. */
function mapTokens(sequences: number[][], length: number, sharesPrefixes = false) {
  const tokens = new Array<number>(sequences.length * length).fill(0);
  const following = new Map<string, number>();
  const [owners, repeats, repeated]: [number[], number[], number[]] = [[], [], []];
  for (const [row, ids] of sequences.entries()) {
    let token = sharesPrefixes ? -1 : -1 - row;
    for (const [place, id] of ids.entries()) {
      const [key, fresh] = [`${token} ${id}`, following.size];
      token = following.get(key) ?? fresh;
      following.set(key, token);
      (token === fresh ? owners : repeats).push(row, place);
      if (token !== fresh) repeated.push(token);
      tokens[row * length + place] = token;
    }
  }
  const maps: Record<string, Input> = {
    "unpadding/slots": [tokens.flatMap((token) => [0, token]), [sequences.length, length, 2]],
    "unpadding/owners": [owners, [1, following.size, 2]],
    "unpadding/repeat_slots": [repeats, [repeated.length, 2]],
    "unpadding/repeat_tokens": [repeated, [repeated.length]],
  };
  return { tokens, maps };
}
