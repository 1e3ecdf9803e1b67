// The page's surroundings: its settings, its storage, and the site whose widget it is, if it is one. See `widget.js`.

export const settings = JSON.parse(document.getElementById("settings").textContent);
const origin = settings.widget?.origin ?? location.origin;

const tell = (message, ...ports) => parent.postMessage(message, origin, ports);

function request(type) {
  const { port1, port2 } = new MessageChannel();
  tell({ type }, port2);
  return new Promise((resolve) => (port1.onmessage = ({ data }) => resolve(data)));
}

/** A copy of what the site stores for the widget. Like `localStorage`, it has its entries as properties. */
class SiteStorage {
  getItem(key) {
    return Object.hasOwn(this, key) ? this[key] : null;
  }

  setItem(key, value) {
    if (value === this.getItem(key)) return;
    this.take(key, value);
    tell({ type: "store", key, value });
  }

  removeItem(key) {
    this.setItem(key, null);
  }

  take(key, value) {
    if (value === null) delete this[key];
    else this[key] = value;
  }
}

const start = settings.widget && (await request("start"));

export const storage = start ? Object.assign(new SiteStorage(), Object.fromEntries(start.entries)) : localStorage;

/** Undefined unless the page is a widget. */
export const site = start && {
  options: start.options,
  isOpen: start.isOpen,
  isOwnOrigin: origin === location.origin,
  close: () => tell({ type: "close" }),
  token: () => request("token"),
};

export const branding = { ...settings.branding, ...(start && { name: start.options.title, color: start.options.color }) };

/** Whether the user can see the page. */
export const isInView = () => !document.hidden && site?.isOpen !== false;

if (branding.color && CSS.supports("color", branding.color)) {
  document.documentElement.style.setProperty("--brand", branding.color);
  document.documentElement.classList.add("branded");
}

addEventListener("message", ({ source, origin: sender, data }) => {
  if (!site || source !== parent || sender !== origin) return;
  if (data.type === "stored") {
    storage.take(data.key, data.value);
    dispatchEvent(new StorageEvent("storage", { key: data.key, newValue: data.value }));
  } else if (data.type === "visible") {
    site.isOpen = data.isOpen;
    document.dispatchEvent(new Event("visibilitychange"));
  }
});
