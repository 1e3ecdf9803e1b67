// A user's own session, in which the text of a running turn arrives as it is written.

import { isInView } from "../shared/host.js";
import { LiveSession } from "../shared/live-session.js";
import { redraw, redrawSoon } from "../shared/page.js";
import { whileVisible } from "../shared/visibility.js";

const PAGE_SIZE = 20;
const RETRY_MS = 2000;

export class StreamingSession extends LiveSession {
  /** The turn that is being streamed, as it now is, and the controller of that stream. */
  #stream = null;
  #isPaused = false;

  constructor(client, id, onChange) {
    super(client, id, { order: "desc", pageSize: PAGE_SIZE });
    this.onChange = () => (this.#followRunningTurn(), onChange());
    whileVisible(this.signal, (signal) => signal.addEventListener("abort", () => this.#endStream()));
  }

  get turns() {
    const streamed = this.#stream?.turn;
    return super.turns.map((turn) => (turn.number === streamed?.number && turn.status === "running" ? streamed : turn));
  }

  /**
   * Makes a request that answers with a turn's states, and resolves at the first. Until then it goes on even if the
   * session is closed. `open` is given the request's options.
   */
  async start(open) {
    const controller = new AbortController();
    const states = open({ events: "parts", signal: controller.signal });
    const { value: turn } = await states.next();
    if (turn.status === "running" && !this.signal.aborted) this.#show(turn, states, controller);
    else controller.abort();
    this.put(turn);
  }

  #followRunningTurn() {
    const turn = super.turns.find((it) => it.status === "running");
    if (!turn || turn.number === this.#stream?.turn.number || this.#isPaused || !isInView()) return;
    const controller = new AbortController();
    this.#show(turn, this.client.follow(this.id, turn.number, { events: "parts", signal: controller.signal }), controller);
  }

  async #show(first, states, controller) {
    this.#endStream();
    const stream = (this.#stream = { turn: first, controller });
    try {
      for await (const turn of states) {
        if (stream !== this.#stream) return;
        if (turn.status === "running") stream.turn = turn;
        else if (turn.status !== "queued") this.put(turn);
        redrawSoon();
      }
    } catch {
      if (stream !== this.#stream) return;
      // What has come so far stays in view. The session's events report whatever is wrong for good.
      if (this.list.find(first.number)?.status === "running") this.list.put(stream.turn);
      this.#isPaused = true;
      setTimeout(() => ((this.#isPaused = false), this.signal.aborted || this.#followRunningTurn()), RETRY_MS);
    }
    if (stream === this.#stream) this.#endStream();
    if (!this.signal.aborted) this.#followRunningTurn();
    redraw();
  }

  #endStream() {
    this.#stream?.controller.abort();
    this.#stream = null;
  }
}
