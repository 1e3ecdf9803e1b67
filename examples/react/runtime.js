// An assistant-ui runtime whose threads are chatsvc's sessions. The address names the open one, so a reload keeps it.

import { useExternalStoreRuntime } from "@assistant-ui/react";
import { useEffect, useState } from "react";

export function useChatsvc(client) {
  const [id, setId] = useState(location.hash.slice(1));
  const [sessions, setSessions] = useState([]);
  const [turns, setTurns] = useState({});
  const [error, setError] = useState(null);
  const open = (sessionId) => setId((location.hash = sessionId));
  const listSessions = () => client.sessions().then((page) => setSessions(page.items));

  // Everything that happens in the thread arrives here, whoever wrote it: this tab, another one, or staff.
  useEffect(() => {
    const controller = new AbortController();
    const { signal } = controller;
    const fail = (cause) => signal.aborted || setError(cause);
    const put = (turn) => signal.aborted || setTurns((all) => ({ ...all, [turn.number]: turn }));
    async function show(turn) {
      put(turn);
      if (turn.status === "running") for await (const state of client.follow(id, turn.number, { signal })) put(state);
    }
    async function readHistory(cursor) {
      const page = await client.turns(id, { cursor });
      for (const turn of page.items) show(turn).catch(fail);
      if (page.next_cursor) await readHistory(page.next_cursor);
    }
    async function listen() {
      let isFirst = true;
      for await (const { event, data } of client.listen(id, { signal })) {
        if (isFirst) await readHistory();
        if (event === "turn") show(data).catch(fail);
        else await listSessions();
        isFirst = false;
      }
    }
    setTurns({});
    (id ? listen() : listSessions()).catch(fail);
    return () => controller.abort();
  }, [client, id]);

  async function onNew({ content: [{ text }] }) {
    let sessionId = id;
    try {
      setError(null);
      sessionId ||= (await client.createSession()).id;
      for await (const _stored of client.send(sessionId, text, { if_busy: "enqueue" })) break;
      open(sessionId);
    } catch (cause) {
      if (sessionId && !id && cause.status >= 400 && cause.status < 500) client.remove(sessionId); // it was refused
      setError(cause);
      runtime.thread.composer.setText(text);
    }
  }

  const shown = Object.values(turns).filter((turn) => !turn.superseded_by);
  const running = shown.find((turn) => turn.status === "running");
  const threads = sessions.map((it) => ({ id: it.id, title: it.title, status: "regular" }));
  const runtime = useExternalStoreRuntime({
    messages: shown.flatMap(messagesOf),
    convertMessage: (message) => message,
    isRunning: Boolean(running),
    onNew,
    onCancel: () => client.cancel(id, running.number),
    adapters: { threadList: { threadId: id || undefined, threads, onSwitchToThread: open, onSwitchToNewThread: () => open("") } },
  });
  return { runtime, error };
}

function messagesOf(turn) {
  const author = turn.parts.find((part) => part.role === "agent")?.author;
  const reply = turn.reply || turn.error?.message || turn.notice;
  return [
    turn.message && { id: `${turn.number}-user`, role: "user", content: turn.message },
    (reply || turn.status === "running") && { id: `${turn.number}`, role: "assistant", content: reply ?? "", metadata: { custom: { author } } },
  ].filter(Boolean);
}
