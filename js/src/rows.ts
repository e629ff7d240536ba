/** Rows as in a JSONL file, read into the tokens that Python would give them. */

import { Tokenizer } from "@huggingface/tokenizers";
import type { Bundle } from "./bundle.js";
import { Chat, type Message } from "./chat.js";
import { need, OnnxTrainError } from "./errors.js";
import type { Manifest, Rendered } from "./manifest.js";

export type Row =
  | { messages: Message[] }
  | { prompt: string; completion: string }
  | { text: string; label?: string | number };

export interface Encoded {
  ids: number[];
  /** For a language model: which tokens it learns to predict. */
  supervised?: boolean[];
  /** For a classifier: the index of the row's label. */
  label?: number;
}

type Fields = Record<string, unknown>;

/** Python and JavaScript disagree on whether these are spaces, and a lone surrogate is no text. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: those are what it is to find.
const AMBIGUOUS = /[\x1c-\x1f\x85\ufeff\p{Surrogate}]/u;

export class Reader {
  private readonly tokenizer: Tokenizer;
  private readonly reading: Manifest["reading"];
  private readonly chat: Chat | undefined;

  constructor(private readonly bundle: Bundle) {
    const described = JSON.parse(new TextDecoder().decode(bundle.file("tokenizer.json")));
    this.tokenizer = new Tokenizer(described, {});
    this.reading = bundle.manifest.reading;
    this.chat = this.reading.chat ? new Chat(this.reading.chat) : undefined;
    for (const probe of this.reading.probes) {
      const found = probe.supervised ? this.supervised(probe) : { ids: this.ids(probe.text, true) };
      if (`${found.ids};${found.supervised}` !== `${probe.ids};${probe.supervised}`) {
        throw new OnnxTrainError(
          "@huggingface/tokenizers reads this model's texts otherwise than Python does. " +
            "Upgrade it, or train with the command onnxtrain.",
        );
      }
    }
  }

  rows(rows: readonly Row[]): Encoded[] {
    return eachOf(rows, "Row", (row) => {
      const { id: _, ...fields } = row as Fields;
      return this.fitting(
        this.reading.labels ? this.labelled(fields) : this.supervised(this.rendered(fields)),
      );
    });
  }

  texts(rows: readonly (string | { text: string })[]): Encoded[] {
    return eachOf(rows, "Row", (row) => {
      const fields = typeof row === "string" ? { text: row } : row;
      return this.fitting({ ids: this.ids(textOf(fields, "text"), true) });
    });
  }

  /** The tokens after which the model answers. */
  prompt(prompt: string | Message[]): number[] {
    return eachOf([prompt], "Prompt", () => {
      const turns = turnsOf(
        typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt,
      );
      const ids = this.ids(
        this.chat?.render(turns, true) ?? turns.map((turn) => turn.content).join(""),
      );
      return this.fitting({ ids: this.chat ? ids : [...this.missingOpening(ids), ...ids] }).ids;
    }).flat();
  }

  decode(ids: number[]): string {
    return ids.length ? this.tokenizer.decode(ids, { clean_up_tokenization_spaces: false }) : "";
  }

  private labelled(fields: Fields): Encoded {
    const labels = need(this.reading.labels, "labels");
    const label = labels.indexOf(`${fields.label}`.trim());
    if (!hasOnly(fields, "text", "label") || label < 0 || typeof fields.label === "object") {
      throw new OnnxTrainError(
        `it needs a "text" and a "label" alone, one of: ${labels.join(", ")}`,
      );
    }
    return { ids: this.ids(textOf(fields, "text"), true), label };
  }

  private rendered(fields: Fields): Rendered {
    if (hasOnly(fields, "text")) {
      const text = textOf(fields, "text");
      return { text, spans: [[0, text.length]] };
    }
    let messages = fields.messages;
    if (hasOnly(fields, "prompt", "completion")) {
      const [prompt, completion] = [textOf(fields, "prompt"), textOf(fields, "completion")];
      const text = prompt + completion;
      if (!this.chat) return { text, spans: [[prompt.length, text.length]] };
      messages = [
        { role: "user", content: prompt },
        { role: "assistant", content: completion },
      ];
    } else if (!hasOnly(fields, "messages")) {
      throw new OnnxTrainError(
        `it has ${Object.keys(fields).join(", ") || "nothing"}, and needs "messages", ` +
          '"prompt" with "completion", or "text", alone',
      );
    }
    if (!this.chat)
      throw new OnnxTrainError('the model has no chat template. Use "prompt" and "completion"');
    const turns = turnsOf(messages);
    return this.chat.rendered(
      turns,
      turns.map((turn) => turn.role === "assistant"),
    );
  }

  private supervised({ text, spans, is_chat }: Rendered): Encoded {
    let ids = this.ids(text);
    let supervised = ids.map(() => false);
    for (const [start, end] of spans) {
      const last = end === text.length ? ids.length : this.tokenAt(text, ids, end, false);
      supervised.fill(true, this.tokenAt(text, ids, start, true), last);
    }
    if (!is_chat) {
      const { closing = [] } = this.reading;
      const before = this.missingOpening(ids);
      const after = `${ids.slice(-closing.length)}` === `${closing}` ? [] : closing;
      ids = [...before, ...ids, ...after];
      supervised = [...before.map(() => false), ...supervised, ...after.map(() => true)];
    }
    if (!supervised.fill(false, 0, 1).includes(true)) {
      throw new OnnxTrainError("it has no answer, so there is nothing to learn from it. Add one");
    }
    return { ids, supervised };
  }

  /** The token at a place in the text. This tokenizer gives no offsets, so the start is encoded. */
  private tokenAt(text: string, ids: number[], place: number, mayStraddle: boolean): number {
    const before = place ? this.ids(text.slice(0, place)) : [];
    let index = before.findIndex((id, at) => id !== ids[at]);
    if (index < 0) return before.length;
    const { length } = this.decode(before);
    while (index < ids.length && this.decode(ids.slice(0, index + 1)).length <= length) index++;
    const word = this.decode(ids.slice(index, index + 1));
    if (mayStraddle && word.trim() && !word.includes("\ufffd")) return index;
    throw new OnnxTrainError(
      "an answer begins or ends inside a token. Take out the spaces around it",
    );
  }

  private ids(text: string, special = false): number[] {
    return this.tokenizer.encode(text, { add_special_tokens: special }).ids;
  }

  private missingOpening(ids: number[]): number[] {
    const { opening = [] } = this.reading;
    return opening.every((id, index) => id === ids[index]) ? [] : opening;
  }

  private fitting(row: Encoded): Encoded {
    const most = this.bundle.manifest.max_length;
    if (row.ids.length > most) {
      throw new OnnxTrainError(
        `it has ${row.ids.length} tokens, and the most is ${most}. Shorten it`,
      );
    }
    if (!row.ids.every((id) => id < (this.reading.vocabulary ?? Infinity))) {
      throw new OnnxTrainError("it has a token that the model does not know. Remove it");
    }
    return row;
  }
}

function eachOf<Given, Read>(given: readonly Given[], what: string, read: (each: Given) => Read) {
  if (!Array.isArray(given) || !given.length)
    throw new OnnxTrainError("Give an array of one row or more.");
  return given.map((each, index): Read => {
    try {
      if (!each) throw new OnnxTrainError("it is empty. Fill it in");
      return read(each);
    } catch (cause) {
      if (!(cause instanceof OnnxTrainError)) throw cause;
      throw new OnnxTrainError(`${what} ${index + 1}: ${cause.message}.`, { cause });
    }
  });
}

function hasOnly(fields: Fields, ...keys: string[]): boolean {
  return `${Object.keys(fields).sort()}` === `${keys.sort()}`;
}

function textOf(fields: Fields, key: string): string {
  const text = fields[key];
  if (typeof text !== "string" || !text.trim())
    throw new OnnxTrainError(`"${key}" holds no text. Fill it in`);
  const odd = AMBIGUOUS.exec(text)?.[0].charCodeAt(0).toString(16);
  if (odd) throw new OnnxTrainError(`"${key}" holds the character U+${odd}. Remove it`);
  if (key === "prompt" || key === "completion") {
    if (/^\[\s*\{\s*["']/.test(text))
      throw new OnnxTrainError(`"${key}" holds turns. Use "messages"`);
  }
  return text;
}

function turnsOf(messages: unknown): Message[] {
  const isPlain = (turn: Fields) =>
    turn &&
    hasOnly(turn, "role", "content") &&
    ["system", "user", "assistant"].includes(`${turn.role}`);
  if (!Array.isArray(messages) || !messages.length || !messages.every(isPlain)) {
    throw new OnnxTrainError(
      'each message needs a "role" (system, user or assistant) and a "content", alone',
    );
  }
  return messages.map((turn) => ({ role: turn.role, content: textOf(turn, "content") }));
}
