// What the typed modules share. The records are those of frames/ and controls/control.py.

export type Send = (command: string, ...values: unknown[]) => void;

export interface Control {
  kind: "button" | "errand" | "select" | "switch" | "slider" | "tick" | "word" | "draft" | "file" | "label";
  id: string;
  label: string;
  value: unknown;
  options: [value: string, text: string, heading: string][];
  span: [least: number, most: number, step: number] | null;
  help: string;
  look: string;
  name: string;
  takes: string;
  heir: string;
  disabled: boolean;
}

export interface Gallery {
  index: number;
  queries: number;
  columns: number;
  order: string;
  heads: Int32Array;
  levels: Uint8Array;
  sinkMass: Float32Array;
  lookBack: Float32Array;
  copying: Float32Array | null;
}

export interface Sinks {
  index: number;
  queries: number;
  near: number;
  held: number;
  origins: Int32Array;
  labels: string[];
  received: Float32Array;
  keyNorms: Float32Array;
  valueNorms: Float32Array;
  hiddenSizes: Float32Array | null;
}

/** A number of keys for each key-value head, layer by layer. */
export interface Sizes {
  layerNumbers: number[];
  groups: number;
  keys: Int32Array;
}

export interface Budgets extends Sizes {
  sizes: Int32Array;
  harm: Float32Array;
  meanHarm: Float32Array;
  prediction: string;
}

export interface Plotly {
  react(plot: HTMLElement, data: object[], layout: object, config: object): void;
  Plots: { resize(plot: HTMLElement): void };
}

/** Sets of numbers: the first of each stretch, and the one after its last. */
export type Spans = [first: number, end: number][];

export interface Knockout {
  tokens: Spans;
  layers: Spans | null;
  heads: Spans | null;
  start: number;
  stop: number | null;
  part: "key" | "value";
}

export interface Store {
  run: {
    policy: string;
    layers: number;
    heads: number;
    groups: number;
    /** Under `PerHead`: the facts that differ, by layer and key-value head. */
    byHead: object[][] | null;
    /** Whether the heads of all layers compete for one budget. */
    oneBudget: boolean;
    layerNumbers: number[];
    sinks: number;
    massTokens: number;
    live: boolean;
    recomputes: boolean;
    format: string | null;
    pins: Spans;
    knockouts: Knockout[];
  };
  step: {
    index: number;
    rounding: Float32Array | null;
    heldKeys: Int32Array | null;
  };
  tokens: Map<number, { label: string }>;
  /** Whether the next token to be pressed ends a span. */
  extending?: boolean;
  followsHead?: boolean;
  plan?: { policy: string } | null;
  layer: number;
  head: number;
  controls?: Record<string, Control[]>;
  /** The other lane, side by side. */
  other?: Store | null;
  status?: { tab: string };
  connected?: boolean;
  plotly?: Plotly;
  studies?: { outdated: boolean };
  budgets?: Budgets | null;
  gallery?: Gallery | null;
  sinks?: Sinks | null;
}

export interface Outbox {
  send: Send;
  /** Of several with one `key`, only the newest goes while the kernel has yet to answer. */
  sendLatest(key: string, command: string, ...values: unknown[]): void;
  sendFile(file: File): Promise<void>;
  heard(number: number): void;
  /** Whether the kernel has yet to answer a command, or one of this name. */
  awaits(command?: string): boolean;
}

export interface Reading {
  title: string;
  lines: [name: string, value: string | number][];
  origin?: number;
}

export interface Probe {
  describe(): Reading | null;
  /** In the window's coordinates. */
  where(): [x: number, y: number];
  pinned: boolean;
}

export type Point = (probe: Probe | null) => void;

export interface Press {
  /** In the window's coordinates. */
  at: [x: number, y: number];
  isShifted: boolean;
  /** Side by side: one policy predicted this token clearly better. */
  isColoured?: boolean;
}

/** Opens the menu of a token, or of the span between it and `from`. */
export type Offer = (store: Store, origin: number | undefined, press: Press, from?: number) => void;

export interface Page {
  store: Store;
  outbox: Outbox;
  send: Send;
  point: Point;
  offer: Offer;
  redraw(...parts: string[]): void;
  row(name: string): HTMLElement;
  /** How the panels draw, in both lanes alike. */
  view: object;
}

export interface Ramp {
  css: string[];
  pixels: Uint32Array;
}

export type Palette = Record<
  "ink" | "muted" | "line" | "sink" | "window" | "evicted" | "accent" | "good" | "card",
  string
> &
  Record<"attention" | "ratio", Ramp> & { stripes: CanvasPattern };

/** An ipywidgets model. */
export interface Channel {
  comm_live: boolean;
  send(content: object, callbacks?: undefined, buffers?: ArrayBuffer[]): void;
  on(event: string, listener: (message: { view: string; again: number }, buffers: DataView[]) => void): void;
  off(event: string, listener: (message: { view: string; again: number }, buffers: DataView[]) => void): void;
}
