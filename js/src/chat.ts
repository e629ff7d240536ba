/**
 * A conversation as text, and where the assistant's words stand in it.
 *
 * This is Python's `data/answers.py` for turns of plain text: numbered marks around each text show
 * where the template puts it, and an answer begins where the generation prompt would end.
 */

import { Template } from "@huggingface/jinja";
import { OnnxTrainError } from "./errors.js";
import type { ChatFrame, Rendered, Span } from "./manifest.js";

export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
}

const TAG = "<[^<>\\s]{1,40}>";
const PREFIX = "7391046528";
const MARK = new RegExp(`${PREFIX}(\\d{7})`);
/** Templates test for these and strip them, so they stay outside the marks. */
const LOOKED_FOR = new RegExp(
  `(\\s*(?:${TAG}|/(?:no_?)?think(?![\\p{L}\\p{N}_]))\\s*|^\\s+|(?<=\\S)\\s+$)`,
  "u",
);
const UNFINISHED = /(?:<[^<>\s]*|\[[^[\]\s]*|[\p{L}\p{N}_]+)$/u;

export class Chat {
  private template: Template | undefined;

  constructor(private readonly frame: ChatFrame) {}

  render(messages: Message[], prompt = false): string {
    // This Jinja strips all spaces, whichever characters it is told to.
    if (
      /strip\(\s*[^\s)]/.test(this.frame.template) &&
      messages.some(({ content }) => content !== content.trim())
    ) {
      throw new OnnxTrainError("a text begins or ends with a space or a new line. Take it out");
    }
    const given = this.frame.in_parts
      ? messages.map(({ role, content }) => ({ role, content: [{ type: "text", text: content }] }))
      : messages;
    const others = { ...this.frame.variables, tools: null, documents: null };
    try {
      this.template ??= new Template(this.frame.template); // Its parser lacks some of Jinja.
      return this.template.render({ ...others, messages: given, add_generation_prompt: prompt });
    } catch (cause) {
      throw new OnnxTrainError(`the model's chat template refuses it (${cause}). Fix the row`, {
        cause,
      });
    }
  }

  /** `learns` says of each message whether it is supervised. */
  rendered(messages: Message[], learns: boolean[]): Rendered {
    const { bos_token: start } = this.frame.variables;
    for (const { content } of messages) {
      const tokens = ["<think>", "</think>", this.frame.end_token, start];
      const found = tokens.find((token) => token && content.includes(token));
      if (found)
        throw new OnnxTrainError(`it holds ${found}, which only Python follows. Remove it`);
    }
    const text = this.render(messages);
    const { marked, marks } = withMarks(messages);
    const [again, places] = unmarked(this.render(marked));
    const order = [...places.keys()];
    if (again !== text || order.length < marks.length || order.some((n, index) => n !== index)) {
      throw new OnnxTrainError(
        "the model's chat template drops, moves or changes a text. Fix the row",
      );
    }
    const at = (number: number) => places.get(number) ?? (number < 0 ? 0 : text.length);
    const spans = messages.flatMap((_, turn): Span[] => {
      if (!learns[turn]) return [];
      const first = marks.findIndex((mark) => mark.turn === turn);
      const last = marks.findLastIndex((mark) => mark.turn === turn);
      const rest = marks[last]?.rest ?? "";
      const end = at(last) + (text.startsWith(rest, at(last)) ? rest.length : 0);
      const begins = this.start(text, places, windowBefore(marked, turn), [
        at(first - 1),
        at(first),
      ]);
      return [[begins, end + this.closing(text.slice(end, at(last + 1))).length]];
    });
    return { text, spans, is_chat: true };
  }

  private start(text: string, places: Map<number, number>, asked: Message[], room: Span): number {
    const starts = [];
    try {
      const [prompt, own] = unmarked(this.render(asked, true));
      const [number = -1, place = 0] = [...own].findLast(([each]) => places.has(each)) ?? [];
      const [base, lead] = [places.get(number) ?? 0, prompt.slice(place)];
      starts.push(base + sharedStart(lead, text.slice(base, base + lead.length + 1)));
    } catch {
      // Nothing that the template takes for a question comes first.
    }
    const { header } = this.frame;
    const found = header ? text.slice(...room).lastIndexOf(header) : -1;
    if (found >= 0) starts.push(room[0] + found + header.length);
    return starts.length ? Math.min(Math.max(room[0], ...starts), room[1]) : room[1];
  }

  private closing(after: string): string {
    const { end_marker: marker, other_tokens: others } = this.frame;
    const gap = after.length - after.trimStart().length;
    const found = marker ? after.indexOf(marker) : -1;
    if (found >= 0 && found <= gap) return after.slice(0, found + marker.length);
    const token =
      others.find((each) => after.startsWith(each, gap)) ??
      new RegExp(`^${TAG}`, "u").exec(after.slice(gap))?.[0];
    return token ? after.slice(0, gap + token.length) : "";
  }
}

function withMarks(messages: Message[]) {
  const marks: { turn: number; rest: string }[] = [];
  const mark = (turn: number, rest: string) =>
    PREFIX + `${marks.push({ turn, rest }) - 1}`.padStart(7, "0");
  const marked = messages.map(({ role, content }, turn) => {
    const pieces = content.split(LOOKED_FOR);
    const last = pieces.findLastIndex((piece, index) => piece && index % 2 === 0);
    if (last < 0 || !content.trim())
      throw new OnnxTrainError(`message ${turn + 1} has no words. Fill it in`);
    const rest = pieces
      .slice(last + 1)
      .join("")
      .trimEnd();
    const around = (piece: string, index: number) =>
      piece && index % 2 === 0
        ? mark(turn, "") + piece + mark(turn, index === last ? rest : "")
        : piece;
    return { role, content: pieces.map(around).join("") };
  });
  return { marked, marks };
}

/** The text without marks, and where each mark first stood, in the text's order. */
function unmarked(rendered: string): [string, Map<number, number>] {
  const places = new Map<number, number>();
  let text = "";
  for (const [index, piece] of rendered.split(MARK).entries()) {
    if (index % 2 === 0) text += piece;
    else if (!places.has(Number(piece))) places.set(Number(piece), text.length);
  }
  return [text, places];
}

/** The instructions, the last question, and all since the last answer. */
function windowBefore(messages: Message[], turn: number): Message[] {
  const before = messages.slice(0, turn);
  const opening = messages.findIndex(({ role }) => role !== "system");
  const lastOf = (...roles: string[]) =>
    Math.max(
      opening,
      before.findLastIndex(({ role }) => roles.includes(role)),
    );
  const [question, since] = [lastOf("user"), lastOf("user", "assistant")];
  const asked = question < since ? before.slice(question, question + 1) : [];
  return [...before.slice(0, opening), ...asked, ...before.slice(since)];
}

/** The length of their common beginning, but not into the middle of a word or a tag. */
function sharedStart(first: string, second: string): number {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  if (length === first.length || length === second.length) return length;
  return length - (UNFINISHED.exec(first.slice(Math.max(0, length - 48), length))?.[0].length ?? 0);
}
