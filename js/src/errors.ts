/** Something that the caller can mend. The message says how. */
export class OnnxTrainError extends Error {
  override name = "OnnxTrainError";
}

/** A value that a whole bundle always has. */
export function need<T>(value: T | null | undefined, what: string): T {
  if (value === undefined || value === null) {
    throw new OnnxTrainError(`The bundle lacks ${what}. Run onnxtrain bundle again.`);
  }
  return value;
}

const OUT_OF_MEMORY = /bad_alloc|out of memory|allocat(e|ion)|cannot enlarge|memory access out of/i;

/** The runtime and the engine have many words for too little memory. */
export function explained(error: unknown): unknown {
  if (error instanceof OnnxTrainError || !OUT_OF_MEMORY.test(String(error))) return error;
  const remedy = "Use shorter rows or a smaller model, or close other tabs and programs.";
  return new OnnxTrainError(`There is too little memory. ${remedy}`, { cause: error });
}
