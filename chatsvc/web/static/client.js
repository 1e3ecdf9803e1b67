// A client for chatsvc's API. It has no dependencies: copy it into your own frontend.

const RETRY_DELAYS_MS = [250, 500, 1000, 2000, 4000, 8000];
// A stream has a heartbeat every 15 seconds at the least. One that is silent for this long is opened again.
const STALL_MS = 40_000;

export class ChatError extends Error {
  /** `status` is 0 when the service could not be reached. */
  constructor(status, { message, ...details }) {
    super(message);
    Object.assign(this, { status }, details);
  }
}

export class Client {
  #fetched = null; // what the function `token` has last promised

  /** `token` may be a function that gives one, or promises it. It is asked again when the service refuses that. */
  constructor({ url = "", token, parse = JSON.parse } = {}) {
    Object.assign(this, { url, token, parse });
  }

  profiles = (query) => this.json("GET", "profiles", { query });
  sessions = (query) => this.json("GET", "sessions", { query });
  createSession = (body = {}, { idempotencyKey, signal } = {}) =>
    this.json("POST", "sessions", { body, signal, headers: idempotencyKey && { "Idempotency-Key": idempotencyKey } });
  session = (id) => this.json("GET", at(id));
  rename = (id, title) => this.json("PATCH", at(id), { body: { title } });
  remove = (id) => this.json("DELETE", at(id));
  turns = (id, query) => this.json("GET", `${at(id)}/turns`, { query });
  cancel = (id, number) => this.json("POST", `${at(id, number)}/cancel`);
  rate = (id, number, rating, comment) => this.json("PUT", `${at(id, number)}/feedback`, { body: { rating, comment } });
  prompt = (id, number) => this.json("GET", `${at(id, number)}/prompt`);
  why = (id, number, phrase) => this.json("GET", `${at(id, number)}/prompt/why`, { query: { phrase } });
  versions = (id, number, query) => this.json("GET", `${at(id, number)}/versions`, { query });
  versionGroups = (id) => this.json("GET", `${at(id)}/versions`);
  select = (id, number) => this.json("POST", `${at(id, number)}/select`);
  memories = () => this.json("GET", "memories");
  saveMemory = (text) => this.json("POST", "memories", { body: { text } });
  editMemory = (id, text) => this.json("PATCH", memoryAt(id), { body: { text } });
  removeMemory = (id) => this.json("DELETE", memoryAt(id));
  handOver = (id, reason) => this.json("POST", `${at(id)}/handover`, { body: { reason } });
  withdrawHandover = (id) => this.json("DELETE", `${at(id)}/handover`);
  leaveContact = (id, contact) => this.json("PUT", `${at(id)}/contact`, { body: { contact } });
  exportData = async () => (await this.request("GET", "me/export")).blob();
  removeData = () => this.json("DELETE", "me");
  file = (id) => this.json("GET", fileAt(id));
  download = async (id) => (await this.request("GET", `${fileAt(id)}/content`)).blob();
  removeFile = (id) => this.json("DELETE", fileAt(id));

  /** Uploads a File or a Blob. Give the answer's `id` to `send`, in `attachments`. */
  upload(file, { name = file.name, charset, signal } = {}) {
    const body = new FormData();
    body.append("file", file, name ?? "file");
    if (charset) body.append("charset", charset);
    return this.json("POST", "files", { body, signal });
  }

  /**
   * Sends a message and yields the turn each time it changes. Aborting stops the listening, not the reply.
   * With `events: "parts"`, the turn's `parts` grow as they are written. Otherwise only its `reply` does.
   * To try a message again after an error, give both tries the same `idempotencyKey`, and it is stored once.
   */
  send(id, message, { signal, idempotencyKey, ...options } = {}) {
    return this.#post(`${at(id)}/turns`, { message, ...options }, signal, idempotencyKey);
  }

  /** Gives a waiting turn its `results` or `approvals`, and yields it as `send` does. A failed one needs neither. */
  resume(id, number, { signal, ...answers } = {}) {
    return this.#post(`${at(id, number)}/resume`, answers, signal);
  }

  /** Continues the last reply, if it was cut off, and yields the new turn that has all of it, as `send` does. */
  continueReply(id, number, { signal, idempotencyKey, ...options } = {}) {
    return this.#post(`${at(id, number)}/continue`, options, signal, idempotencyKey);
  }

  /** Yields a turn from the start of its reply to its end, as after a reload. */
  follow(id, number, { signal, events } = {}) {
    return this.#watch(() => this.events("GET", `${at(id, number)}/events`, { query: { events }, signal }), signal);
  }

  /**
   * Yields `{ event, data }` for all that happens in a session, until it is deleted or `signal` aborts. The first is the
   * "session" as it is. A dropped connection is picked up where it ended. With `asStaff`, it may be any user's session.
   * `onConnection` is given false when reconnecting has failed, and true once it has worked.
   */
  listen(id, { signal, asStaff = false, onConnection } = {}) {
    return this.#listen(`${asStaff ? "admin/" : ""}${at(id)}/events`, signal, onConnection);
  }

  /** Yields the sessions that need staff, now and after each change, until `signal` aborts. */
  async *inbox({ signal, onConnection } = {}) {
    for await (const { data } of this.#listen("admin/inbox/events", signal, onConnection)) yield data;
  }

  async json(method, path, options) {
    const response = await this.request(method, path, options);
    if (response.status === 204) return null;
    const text = await response.text().catch(() => null);
    options?.signal?.throwIfAborted();
    if (text === null) throw unreachable();
    return this.parse(text);
  }

  /** Yields `{ id, event, data }` from any route that streams. EventSource cannot send a token, so it is read by hand. */
  async *events(method, path, { signal, ...options } = {}) {
    const connection = new AbortController();
    const close = () => connection.abort();
    const inTime = (promise) => {
      const timer = setTimeout(close, STALL_MS);
      return promise.finally(() => clearTimeout(timer));
    };
    signal?.throwIfAborted();
    signal?.addEventListener("abort", close);
    try {
      const answer = this.request(method, path, { ...options, signal: connection.signal });
      const response = await (options.body instanceof Blob ? answer : inTime(answer)); // an upload may take any time
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await inTime(reader.read())).done; ) {
        const blocks = (rest + chunk.value).split("\n\n");
        rest = blocks.pop();
        for (const block of blocks) {
          const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
          if (fields.data) yield { ...fields, data: this.parse(fields.data) };
        }
      }
    } catch (error) {
      signal?.throwIfAborted();
      throw error instanceof ChatError ? error : unreachable();
    } finally {
      signal?.removeEventListener("abort", close);
      close();
    }
  }

  async request(method, path, options) {
    if (typeof this.token !== "function") return this.#fetch(this.token, method, path, options);
    for (let isRetry = false; ; isRetry = true) {
      const fetched = (this.#fetched ??= Promise.resolve(this.token()));
      const forget = () => this.#fetched === fetched && (this.#fetched = null);
      const token = await fetched.catch((error) => (forget(), Promise.reject(error)));
      try {
        return await this.#fetch(token, method, path, options);
      } catch (error) {
        if (error.status !== 401) throw error;
        forget();
        if (isRetry) throw error;
      }
    }
  }

  async #fetch(token, method, path, { query = {}, body, headers, signal } = {}) {
    const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
    const isJson = body && !(body instanceof FormData || body instanceof Blob);
    const response = await fetch(`${this.url}/api/v1/${path}?${search}`, {
      method,
      signal,
      body: isJson ? JSON.stringify(body) : body,
      headers: {
        ...(token && { Authorization: `Bearer ${token}` }),
        ...(isJson && { "Content-Type": "application/json" }),
        ...headers,
      },
    }).catch(() => null);
    signal?.throwIfAborted();
    if (!response) throw unreachable();
    if (response.ok) return response;
    const answer = await response.json().catch(() => null);
    throw new ChatError(response.status, answer?.error ?? { message: `The service answered ${response.status}.` });
  }

  async *#listen(path, signal, onConnection) {
    for (let failures = 0, lastId; ; failures++) {
      if (failures === 2) onConnection?.(false);
      try {
        const headers = lastId && { "Last-Event-ID": lastId };
        for await (const { id, event, data } of this.events("GET", path, { headers, signal })) {
          if (failures >= 2) onConnection?.(true);
          [lastId, failures] = [id, 0];
          yield { event, data };
          if (event === "deleted") return;
        }
      } catch (error) {
        signal?.throwIfAborted();
        if (error.status === 404 && lastId) return yield { event: "deleted", data: {} };
        if (!isWorthReconnecting(error)) throw error;
      }
      // The waits differ, or all the listeners of a worker that has stopped would come back at once.
      await sleep((RETRY_DELAYS_MS[failures] ?? RETRY_DELAYS_MS.at(-1)) * (0.5 + Math.random()));
    }
  }

  #post(path, body, signal, key = randomId()) {
    const options = { body: { stream: true, ...body }, headers: { "Idempotency-Key": key }, signal };
    return this.#watch(() => this.events("POST", path, options), signal);
  }

  /** A dropped connection is picked up where it ended. Before `start`, the idempotency key makes a repeat safe. */
  async *#watch(open, signal) {
    let turn, lastId;
    const resume = () =>
      this.events("GET", `${at(turn.session_id, turn.number)}/events`, { headers: { "Last-Event-ID": lastId }, signal });
    for (let failures = 0; ; failures++) {
      try {
        for await (const { id, event, data } of turn ? resume() : open()) {
          if (event === "delta") turn = { ...turn, status: "running", reply: turn.reply + data.text };
          else if (event === "part") turn = withPart(turn, data.index, data.part);
          else if (event === "part_delta") turn = withText(turn, data.index, data.text);
          else if (event === "start" || event === "done") turn = data;
          else continue;
          [lastId, failures] = [id, 0];
          yield turn;
          if (event === "done") return;
        }
      } catch (error) {
        signal?.throwIfAborted();
        const isRefusal = error.status > 0 && (error.status <= 500 || error.code === "hook_failed");
        if (turn ? !isWorthReconnecting(error) : isRefusal) throw error;
      }
      if (failures === RETRY_DELAYS_MS.length) {
        throw new ChatError(0, { code: "unreachable", message: "The service is not available." });
      }
      await sleep(RETRY_DELAYS_MS[failures]);
    }
  }
}

export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const unreachable = () => new ChatError(0, { code: "unreachable", message: "The service cannot be reached." });
const isWorthReconnecting = ({ status }) => !status || status >= 500 || status === 429;
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

const at = (id, number) => `sessions/${encodeURIComponent(id)}${number ? `/turns/${number}` : ""}`;

const memoryAt = (id) => `memories/${encodeURIComponent(id)}`;
const fileAt = (id) => `files/${encodeURIComponent(id)}`;

const withText = (turn, index, text) =>
  withPart(turn, index, { ...turn.parts[index], text: turn.parts[index].text + text });

/** The reply is the assistant's texts and refusals, with a blank line between steps and after commentary. */
function withPart(turn, index, part) {
  const parts = Object.assign([...turn.parts], { [index]: part });
  const said = parts.filter(({ role, type }) => role !== "user" && (type === "text" || type === "refusal"));
  const isApart = (one, other) => one.step !== other.step || one.is_commentary !== other.is_commentary;
  const reply = said.map((it, n) => (n > 0 && isApart(it, said[n - 1]) ? "\n\n" : "") + it.text).join("");
  return { ...turn, status: "running", parts, reply };
}
