// The chat widget: <script src="https://chat.example.com/static/widget.js" defer></script>
//
// This file is all that loads until a visitor opens it. The chat itself is the chat page, in a frame. The frame keeps
// nothing in the browser, which may forbid that: this script stores it for the frame, under the site's own origin.
(() => {
  const BRANDING = {};
  const [POLL_MS, QUIET_POLL_MS] = [10_000, 60_000];
  const WORDS = {
    en: { open: "Open the chat", close: "Close the chat", unread: "Open the chat: there is a new message" },
    zh: { open: "打开对话", close: "关闭对话", unread: "打开对话：有新消息" },
  };
  const STYLE = `
    :host { all: initial !important; }
    div { --color: #0b7469; }
    button, iframe { position: fixed; right: 20px; z-index: 2147483000; box-sizing: border-box; border: 0; box-shadow: 0 4px 24px #0004; }
    .left > * { right: auto; left: 20px; }
    button { bottom: 20px; width: 56px; height: 56px; padding: 14px; border-radius: 50%; background: var(--color); cursor: pointer;
      color: #fff; color: oklch(from var(--color) clamp(0, (0.68 - l) * 1000, 1) 0 0); }
    button:focus-visible { outline: 3px solid var(--color); outline-offset: 3px; }
    svg { display: block; fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linecap: round; stroke-linejoin: round; }
    .unread button::after { position: absolute; top: 0; right: 0; width: 12px; height: 12px; border: 2px solid #fff; border-radius: 50%; background: #d93025; content: ""; }
    iframe { bottom: 88px; width: min(400px, 100vw - 40px); height: min(660px, 100dvh - 108px); border-radius: 16px; background: Canvas; color-scheme: light dark; }
    @media (width < 520px), (height < 480px) {
      .ready iframe { inset: 0; width: 100%; height: 100%; border-radius: 0; }
      .ready.open button { display: none; }
    }
    @media print { div { display: none; } }`;

  const script = document.currentScript;
  const service = new URL("..", script.src);
  const prefix = `chatsvc ${service} `;
  if (window.chatsvc?.open) return;
  // `token`, `profile`, `title`, `color`, `position` and `language`
  const options = { title: BRANDING.name, color: BRANDING.color, ...script.dataset, ...window.chatsvc };
  let [frame, isOpen, isReady, isUnread, token] = [null, false, false, false, null];

  const element = (tag, parent) => parent.appendChild(document.createElement(tag));
  const svgElement = (tag, parent) => parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  const host = document.createElement("chatsvc-widget");
  const root = host.attachShadow({ mode: "open" });
  root.adoptedStyleSheets = [new CSSStyleSheet()];
  root.adoptedStyleSheets[0].replaceSync(STYLE);
  const box = element("div", root);
  const launcher = element("button", box);
  const icon = svgElement("path", svgElement("svg", launcher));
  icon.parentNode.setAttribute("viewBox", "0 0 20 20");
  launcher.onclick = () => setOpen(!isOpen);

  function draw() {
    const words = WORDS[/^zh/i.test(options.language ?? navigator.language) ? "zh" : "en"];
    const states = { left: options.position === "left", open: isOpen, ready: isReady, unread: isUnread };
    box.className = Object.keys(states).filter((name) => states[name]).join(" ");
    box.style.setProperty("--color", options.color ?? "");
    launcher.ariaLabel = launcher.title = isOpen ? words.close : isUnread ? words.unread : words.open;
    launcher.ariaExpanded = isOpen;
    icon.setAttribute("d", isOpen ? "M5 8l5 5 5-5" : "M3 4h14v10H9l-4 3v-3H3z");
    if (frame) frame.hidden = !isOpen;
  }

  function setOpen(value) {
    if (value && !frame) {
      const query = service.origin === location.origin ? "" : `?origin=${encodeURIComponent(location.origin)}`;
      frame = Object.assign(document.createElement("iframe"), { title: options.title, allow: "clipboard-write", src: `${service}widget${query}` });
      box.append(frame);
    }
    const hadFocus = root.activeElement === frame;
    [isOpen, isUnread] = [value, isUnread && !value];
    draw();
    if (isOpen) frame.focus();
    else if (hadFocus) launcher.focus();
    if (isReady) tell({ type: "visible", isOpen });
  }

  // A browser that allows the site no storage still gets a chat, until the page is left.
  function stored(action, otherwise) {
    try {
      return action(localStorage);
    } catch {
      return otherwise;
    }
  }
  const ownEntries = (storage) => Object.entries(storage).flatMap(([key, value]) => (key.startsWith(prefix) ? [[key.slice(prefix.length), value]] : []));
  const read = (key) => stored((storage) => storage.getItem(prefix + key), null);
  const siteToken = async () => (typeof options.token === "function" ? options.token() : options.token) ?? null;
  const bearer = (value) => (value ? { Authorization: `Bearer ${value}` } : {});
  const tell = (message) => frame?.contentWindow?.postMessage(message, service.origin);

  addEventListener("message", async ({ source, origin, data, ports: [reply] }) => {
    if (!frame || source !== frame.contentWindow || origin !== service.origin) return;
    if (data.type === "start") {
      const { profile, title, color, language } = options;
      isReady = true;
      draw();
      reply.postMessage({ options: { profile, title, color, language }, isOpen, entries: stored(ownEntries, []) });
    } else if (data.type === "token") {
      const failed = (error) => (console.error("chatsvc: the token function failed.", error), { hasFailed: true });
      reply.postMessage(await siteToken().then((value) => ({ token: value }), failed));
    } else if (data.type === "store") {
      stored((storage) => (data.value === null ? storage.removeItem(prefix + data.key) : storage.setItem(prefix + data.key, data.value)));
    } else if (data.type === "close") setOpen(false);
  });
  addEventListener("storage", ({ key, newValue }) => isReady && key?.startsWith(prefix) && tell({ type: "stored", key: key.slice(prefix.length), value: newValue }));

  /** The frame says which conversations may get an answer later, and how many of their turns the visitor has seen. */
  async function lookForAnswers() {
    const awaited = Object.entries(JSON.parse(read("awaited")) ?? {});
    if (isOpen || document.hidden || !awaited.length) return;
    token ??= (await siteToken()) ?? read("guest");
    const response = await fetch(`${service}api/v1/sessions`, { headers: bearer(token) });
    if (response.status === 401) token = null;
    const sessions = response.ok ? (await response.json()).items : [];
    isUnread = !isOpen && awaited.some(([id, seen]) => sessions.some((it) => it.id === id && it.turn_count > seen));
    draw();
    return !sessions.some((it) => it.handler === "human" || it.running_turn);
  }

  async function poll() {
    const isQuiet = await lookForAnswers().catch(() => true);
    setTimeout(poll, isQuiet ? QUIET_POLL_MS : POLL_MS);
  }

  /** A guest who has signed in takes their conversations along at once, or the next user of this browser would. */
  async function claimGuest() {
    const guest_token = read("guest");
    const own = guest_token && (await siteToken());
    if (!guest_token || !(own || service.origin === location.origin)) return;
    const response = await fetch(`${service}api/v1/guests/claim`, { method: "POST", headers: bearer(own), body: JSON.stringify({ guest_token }) });
    if (!response.ok) return;
    // What the guest has not sent goes the same way, once the frame is next opened.
    const { user } = await (await fetch(`${service}api/v1/me`, { headers: bearer(own) })).json();
    if (user) stored((storage) => (storage.setItem(`${prefix}claimant`, user), storage.removeItem(`${prefix}guest`)));
  }
  const claimQuietly = () => claimGuest().catch(() => {}); // the frame tries again

  window.chatsvc = {
    open: () => setOpen(true),
    close: () => setOpen(false),
    /** Changes any options, as when the visitor has signed in or out. What they were writing is kept. */
    configure(changes) {
      Object.assign(options, changes);
      frame?.remove();
      [frame, isReady, isUnread, token] = [null, false, false, null];
      setOpen(isOpen);
      claimQuietly();
    },
  };
  function start() {
    document.body.append(host);
    draw();
    claimQuietly().then(poll);
  }
  if (document.body) start();
  else addEventListener("DOMContentLoaded", start);
})();
