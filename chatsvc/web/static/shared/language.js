// The pages' language. Each text is written in English where it is used, and `chinese.js` translates it.

import { CHINESE } from "./chinese.js";
import { site, storage } from "./host.js";

const KEY = "chatsvc.language";
export const LANGUAGES = { en: "English", "zh-CN": "简体中文" };

let current;
function choose() {
  const asked = [site?.options.language, storage.getItem(KEY), ...navigator.languages].find((name) => /^(en|zh)\b/i.test(name));
  document.documentElement.lang = current = /^zh/i.test(asked) ? "zh-CN" : "en";
}
choose();
for (const name of ["storage", "languagechange"]) addEventListener(name, choose);

export const language = () => current;

export function setLanguage(name) {
  storage.setItem(KEY, name);
  choose();
}

/** A text in the page's language. Each `{name}` in it is replaced from `values`. */
export function t(english, values = {}) {
  const text = current === "en" ? english : (CHINESE[english] ?? english);
  return text.replace(/\{(\w+)\}/g, (_, name) => values[name]);
}
