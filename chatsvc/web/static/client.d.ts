// The types of client.js. Copy this file beside it.

export interface Page<Item> {
  items: Item[];
  next_cursor: string | null;
}

export interface PageQuery {
  limit?: number;
  cursor?: string | null;
}

export interface OrderedQuery extends PageQuery {
  order?: "asc" | "desc";
}

export interface Profile {
  name: string;
  description: string;
  greeting: string | null;
  /** Whether to offer a person. */
  handover: boolean;
}

export interface Session {
  id: string;
  user: string;
  profile: string;
  title: string | null;
  metadata: Record<string, unknown>;
  /** The user can read it, and only the backend can set it. */
  backend_metadata: Record<string, unknown>;
  status: "active" | "archived";
  handler: "bot" | "human";
  assignee: string | null;
  handover_reason: string | null;
  handed_over_at: string | null;
  needs_follow_up: boolean;
  waiting_since: string | null;
  contact: string | null;
  language: string | null;
  /** Only in the results of a search. */
  turn_count: number;
  running_turn: number | null;
  queued_turns: number;
  created_at: string;
  last_active_at: string;
}

/** A search gives `match`. */
export interface ListedSession extends Session {
  match?: { turn: number; excerpt: string } | null;
}

export type NoticeCode =
  | "handed_over"
  | "nobody_came"
  | "outside_hours"
  | "awaiting_staff"
  | "request_approved"
  | "request_denied"
  | "request_expired"
  | "request_withdrawn"
  | "budget_exceeded"
  | "reply_withheld"
  | "awaiting_answer"
  | "too_many_steps"
  | "only_reasoning"
  | "no_reply"
  | "prompt_cut";

export interface TextPart {
  type: "text" | "reasoning" | "refusal";
  role: "user" | "assistant" | "agent" | "service";
  step: number;
  text: string;
  /** The member of staff who wrote it, if its role is "agent". */
  author?: string | null;
  is_commentary?: boolean | null;
}

export interface FilePart {
  type: "file";
  role: "user" | "agent";
  step: number;
  file_id: string;
  name: string;
  media_type: string;
}

export interface SourcePart {
  type: "source";
  role: "user" | "tool";
  step: number;
  id: string;
  title: string;
  url: string | null;
  page: number | null;
  /** The reply has its `id` in square brackets. While it streams, this is false. */
  cited: boolean;
}

export interface ToolCallPart {
  type: "tool_call";
  role: "assistant";
  step: number;
  id: string;
  name: string;
  arguments: Record<string, unknown>;
  state: "awaiting_result" | "awaiting_approval" | "running" | "done" | "failed" | "approved" | "denied" | "unanswered" | "unknown";
  approver?: "user" | "agent" | null;
  decided_by?: string | null;
  title?: string | null;
  is_private?: boolean | null;
  expires_at?: string | null;
  /** For a request that outlived its turn: the turn that has its outcome, and there, the one that made it. */
  settled_in?: number | null;
  asked_in?: number | null;
}

export interface ToolResultPart {
  type: "tool_result";
  role: "tool";
  step: number;
  id: string;
  output: unknown;
  is_error: boolean;
}

export type Part = TextPart | FilePart | SourcePart | ToolCallPart | ToolResultPart;
export type FinishReason = "stop" | "length" | "content_filter";
export type Rating = "up" | "down";

export interface Usage {
  prompt_tokens: number;
  reply_tokens: number;
  cached_tokens: number;
  reasoning_tokens: number;
  cache_write_tokens: number;
}

export interface Turn {
  session_id: string;
  number: number;
  profile: string;
  profile_version: string | null;
  message: string;
  message_id: string | null;
  reply: string;
  parts: Part[];
  steps: { finish_reason: FinishReason | "tool_calls" | null; usage: Usage }[];
  status: "queued" | "running" | "waiting" | "completed" | "cancelled" | "failed";
  finish_reason: FinishReason | null;
  error: { code: string; message: string } | null;
  notice: string | null;
  notice_code: NoticeCode | null;
  /** What the model did not get whole: how many earlier turns, and the IDs of files. */
  omitted: { turns: number; files: string[] } | null;
  model: string | null;
  handed_over: boolean;
  withdrawn: boolean;
  feedback: { rating: Rating | null; comment: string | null } | null;
  imported: boolean;
  replaces: number | null;
  superseded_by: number | null;
  usage: Usage;
  first_token_ms: number | null;
  created_at: string;
  finished_at: string | null;
}

export type SessionEvent =
  | { event: "session"; data: Session }
  | { event: "turn"; data: Turn }
  | { event: "deleted"; data: Record<string, never> };

export interface Inbox {
  items: { session: Session; since: string; awaits_approval: boolean }[];
  has_more: boolean;
}

export interface Tool {
  name: string;
  description?: string;
  /** The JSON Schema of its arguments. */
  parameters?: Record<string, unknown>;
}

export interface Memory {
  id: string;
  text: string;
  /** Where the model saved it. Both are null once the user has written or edited it. */
  session_id: string | null;
  turn: number | null;
  created_at: string;
  updated_at: string;
}

export interface Passage {
  /** Set if it is from another of the user's sessions. */
  session_id: string | null;
  turn: number;
  side: "message" | "reply" | "tools";
  day: string;
  text: string;
}

export interface ModelRequest {
  step: number;
  messages: { role: "system" | "user" | "assistant" | "tool"; content: string | null; [field: string]: unknown }[];
  text: string | null;
  tools: Required<Tool>[];
  must_answer: boolean;
  tokens: number;
  budget: number;
  breakdown: { system: number; summary: number; window: number; recall: number; message: number; digest: number };
  window: number[];
  recalled: number[];
  passages: Passage[];
  digest: Passage[];
  memories: (Pick<Memory, "id" | "text"> & { day: string | null })[];
  excerpted: string[];
  summary: string | null;
  summary_through: number | null;
}

export interface Prompt extends ModelRequest {
  follow_ups: ModelRequest[];
}

export type Place = "window" | "digest" | "recalled" | "searched" | "shortened" | "outranked" | "edited_away" | "failed" | "forgotten" | "other_session";

/** Where the earlier passages with a phrase went when a turn's prompt was built. */
export interface Explanation {
  verdict: Place | "never_said";
  items: (Passage & { session_id: string; place: Place; shared_words: string[] })[];
  has_more: boolean;
  in_summary: boolean;
  in_memories: boolean;
}

export interface UploadedFile {
  id: string;
  name: string;
  media_type: string;
  size: number;
  created_at: string;
  /** For the user, where its reading is incomplete or a guess. */
  warnings: string[];
  guessed_charset: string | null;
}

export interface Listening {
  /** With "parts", the turn's `parts` grow as they are written. Otherwise only its `reply` does. */
  events?: "text" | "parts";
  /** Aborting stops the listening, and not the reply. */
  signal?: AbortSignal;
}

export interface SendOptions extends Listening {
  attachments?: string[];
  tools?: Tool[];
  reply_schema?: Record<string, unknown> | null;
  context?: { id: string; title?: string; url?: string | null; page?: number | null; text: string }[];
  replaces?: number | null;
  /** With `replaces`: the last turn that you have listed. If the list now ends otherwise, the edit is refused. */
  last_turn?: number | null;
  /** Your own name for the message. Its turn has it too. */
  message_id?: string | null;
  /** Give each try of one message the same key. Unset: a new one. */
  idempotencyKey?: string;
  if_busy?: "reject" | "interrupt" | "enqueue";
}

export interface ResumeOptions extends Listening {
  results?: { id: string; output: unknown; is_error?: boolean }[];
  approvals?: { id: string; approved: boolean; reason?: string | null }[];
}

export interface ListenOptions {
  signal?: AbortSignal;
  /** It is given false when reconnecting has failed, and true once it has worked. */
  onConnection?: (isConnected: boolean) => void;
}

export interface RequestOptions {
  query?: Record<string, string | number | boolean | null | undefined>;
  body?: object;
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

export class ChatError extends Error {
  constructor(status: number, details: { message: string; [field: string]: unknown });
  /** 0 when the service could not be reached. */
  status: number;
  /** Missing if something in front of the service answered. */
  code?: string;
  request_id?: string;
  session_id?: string;
  turn?: number;
  /** Why a file was refused. */
  cause?: string;
}

/** An ID that is fit for `idempotencyKey` and `message_id`. */
export function randomId(): string;

/** A function is asked again when the service refuses its token. */
export type Token = string | (() => string | Promise<string>);

export class Client {
  /** `parse` reads every answer. Replace `JSON.parse` to keep the digits of very large numbers. */
  constructor(options?: { url?: string; token?: Token; parse?: (text: string) => unknown });
  url: string;
  token: Token | undefined;
  parse: (text: string) => unknown;

  profiles(query?: { language?: string }): Promise<{ items: Profile[] }>;
  sessions(query?: PageQuery & { q?: string; profile?: string }): Promise<Page<ListedSession>>;
  createSession(body?: { profile?: string; title?: string; language?: string; metadata?: Record<string, unknown> }, options?: Pick<SendOptions, "idempotencyKey" | "signal">): Promise<Session>;
  session(id: string): Promise<Session>;
  rename(id: string, title: string): Promise<Session>;
  remove(id: string): Promise<null>;
  turns(id: string, query?: OrderedQuery): Promise<Page<Turn>>;
  cancel(id: string, number: number): Promise<Turn>;
  rate(id: string, number: number, rating: Rating | null, comment?: string): Promise<Turn>;
  prompt(id: string, number: number): Promise<Prompt>;
  why(id: string, number: number, phrase: string): Promise<Explanation>;
  versions(id: string, number: number, query?: OrderedQuery): Promise<Page<Turn>>;
  versionGroups(id: string): Promise<{ items: number[][] }>;
  select(id: string, number: number): Promise<Turn>;
  memories(): Promise<Page<Memory>>;
  saveMemory(text: string): Promise<Memory>;
  editMemory(id: string, text: string): Promise<Memory>;
  removeMemory(id: string): Promise<null>;
  handOver(id: string, reason?: string): Promise<Session>;
  withdrawHandover(id: string): Promise<Session>;
  leaveContact(id: string, contact: string | null): Promise<Session>;
  /** All of the user's data, as lines of JSON. */
  exportData(): Promise<Blob>;
  removeData(): Promise<null>;
  file(id: string): Promise<UploadedFile>;
  download(id: string): Promise<Blob>;
  removeFile(id: string): Promise<null>;
  upload(file: Blob, options?: { name?: string; charset?: string; signal?: AbortSignal }): Promise<UploadedFile>;
  /** Sends a message and yields the turn each time it changes. */
  send(id: string, message: string, options?: SendOptions): AsyncGenerator<Turn, void>;
  /** Gives a waiting turn its `results` or `approvals`, and yields it as `send` does. A failed one needs neither. */
  resume(id: string, number: number, options?: ResumeOptions): AsyncGenerator<Turn, void>;
  /** Continues the last reply, if it was cut off, and yields the new turn that has all of it, as `send` does. */
  continueReply(id: string, number: number, options?: Pick<SendOptions, "signal" | "events" | "idempotencyKey">): AsyncGenerator<Turn, void>;
  /** Yields a turn from the start of its reply to its end, as after a reload. */
  follow(id: string, number: number, options?: Listening): AsyncGenerator<Turn, void>;
  /** Yields all that happens in a session, beginning with the session as it is. It reconnects by itself. */
  listen(id: string, options?: ListenOptions & { asStaff?: boolean }): AsyncGenerator<SessionEvent, void>;
  /** Yields the sessions that need staff, now and after each change. It reconnects by itself. */
  inbox(options?: ListenOptions): AsyncGenerator<Inbox, void>;
  /** Yields the events of any route that streams, over one connection. */
  events<Data = unknown>(method: string, path: string, options?: RequestOptions): AsyncGenerator<{ id?: string; event?: string; data: Data }, void>;
  /** Calls any route. `path` is what follows `/api/v1/`. */
  json<Answer = unknown>(method: string, path: string, options?: RequestOptions): Promise<Answer>;
  request(method: string, path: string, options?: RequestOptions): Promise<Response>;
}
