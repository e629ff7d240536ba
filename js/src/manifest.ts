/** What `onnxtrain bundle` writes. `docs/javascript.md` explains the keys. */

export const FORMAT_VERSION = 2;

export interface Port {
  name: string;
  role: string;
  of?: string;
  type: string;
  shape: (number | null)[] | null;
}

export interface Stage {
  forward: string;
  backward?: string;
  /** The stage's own name for a tensor, where that is not the shared graph's. */
  names: Record<string, string>;
}

export interface ChatFrame {
  template: string;
  variables: Record<string, string>;
  in_parts: boolean;
  header: string;
  end_marker: string;
  end_token: string | null;
  other_tokens: string[];
}

export type Span = [start: number, end: number];

export interface Rendered {
  text: string;
  /** The supervised characters. */
  spans: Span[];
  is_chat?: boolean;
}

export interface Manifest {
  format_version: number;
  task: "causal-lm" | "classify";
  files: Record<string, { bytes: number; sha256: string }>;
  parameters: string;
  graphs: Record<string, { file: string; inputs: Port[]; outputs: Port[] }>;
  schedule: Stage[];
  weights: Record<string, { offset: number; bytes: number; type: string; shape: number[] }>;
  lr: number;
  lr_scales: Record<string, number>;
  max_length: number;
  reading: {
    probes: (Rendered & { ids: number[]; supervised?: boolean[] })[];
    labels?: string[];
    vocabulary?: number;
    opening?: number[];
    closing?: number[];
    stop_ids?: number[];
    chat?: ChatFrame | null;
  };
  batching: {
    one_row: boolean;
    pad_id?: number;
    shares_prefixes?: boolean;
    switch_lengths?: number[];
    caches?: Record<string, number[]>;
    context_length?: number | null;
  };
  adapter: {
    config: Record<string, unknown> & { onnxtrain_weights?: string[] };
    tensors: Record<string, { shape: [number, number]; parts: Record<string, [number, number]> }>;
  } | null;
}
