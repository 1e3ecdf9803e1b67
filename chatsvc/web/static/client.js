// A client for chatsvc's API. It has no dependencies: copy it into your own frontend.

const RETRY_DELAYS_MS = [250, 500, 1000, 2000, 4000, 8000];

export class ChatError extends Error {
  /** `status` is 0 when the service could not be reached. */
  constructor(status, { message, ...details }) {
    super(message);
    Object.assign(this, { status }, details);
  }
}

export class Client {
  constructor({ url = "", token }) {
    this.url = url;
    this.token = token;
  }

  profiles = () => this.json("GET", "profiles");
  sessions = (query) => this.json("GET", "sessions", { query });
  createSession = (body = {}) => this.json("POST", "sessions", { body });
  session = (id) => this.json("GET", at(id));
  rename = (id, title) => this.json("PATCH", at(id), { body: { title } });
  remove = (id) => this.json("DELETE", at(id));
  turns = (id, query) => this.json("GET", `${at(id)}/turns`, { query });
  cancel = (id, number) => this.json("POST", `${at(id, number)}/cancel`);
  rate = (id, number, rating, comment) => this.json("PUT", `${at(id, number)}/feedback`, { body: { rating, comment } });
  prompt = (id, number) => this.json("GET", `${at(id, number)}/prompt`);

  /** Sends a message and yields the turn each time it changes. Aborting stops the listening, not the reply. */
  send(id, message, { signal, ...options } = {}) {
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const body = { message, stream: true, ...options };
    return this.#watch(() => this.request("POST", `${at(id)}/turns`, { body, headers, signal }), signal);
  }

  /** Yields a turn from the start of its reply to its end, as after a reload. */
  follow(id, number, { signal } = {}) {
    return this.#watch(() => this.request("GET", `${at(id, number)}/events`, { signal }), signal);
  }

  async json(method, path, options) {
    const response = await this.request(method, path, options);
    return response.status === 204 ? null : response.json();
  }

  async request(method, path, { query = {}, body, headers, signal } = {}) {
    const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
    const response = await fetch(`${this.url}/api/v1/${path}?${search}`, {
      method,
      signal,
      body: body && JSON.stringify(body),
      headers: {
        ...(this.token && { Authorization: `Bearer ${this.token}` }),
        ...(body && { "Content-Type": "application/json" }),
        ...headers,
      },
    }).catch(() => null);
    signal?.throwIfAborted();
    if (!response) throw new ChatError(0, { code: "unreachable", message: "The service cannot be reached." });
    if (response.ok) return response;
    const answer = await response.json().catch(() => null);
    throw new ChatError(response.status, answer?.error ?? { message: `The service answered ${response.status}.` });
  }

  /** A dropped connection is picked up where it ended. Before `start`, the idempotency key makes a repeat safe. */
  async *#watch(open, signal) {
    let turn, lastId;
    const resume = () =>
      this.request("GET", `${at(turn.session_id, turn.number)}/events`, { headers: { "Last-Event-ID": lastId }, signal });
    for (let failures = 0; ; failures++) {
      try {
        for await (const { id, event, data } of events(await (turn ? resume() : open()))) {
          if (event === "delta") turn = { ...turn, reply: turn.reply + data.text };
          else if (event === "start" || event === "done") turn = data;
          else continue;
          [lastId, failures] = [id, 0];
          yield turn;
          if (event === "done") return;
        }
      } catch (error) {
        signal?.throwIfAborted();
        if (error.status > 0 && error.status <= 500) throw error;
      }
      if (failures === RETRY_DELAYS_MS.length) {
        throw new ChatError(0, { code: "unreachable", message: "The service is not available." });
      }
      await new Promise((wake) => setTimeout(wake, RETRY_DELAYS_MS[failures]));
    }
  }
}

const at = (id, number) => `sessions/${encodeURIComponent(id)}${number ? `/turns/${number}` : ""}`;

/** EventSource cannot send a token, so the stream is read by hand. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const blocks = (rest + chunk.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
        if (fields.data) yield { ...fields, data: JSON.parse(fields.data) };
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
