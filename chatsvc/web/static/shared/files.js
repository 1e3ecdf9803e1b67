// Attached files. A link or an `img` cannot send the token, so their bytes are fetched.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { t } from "./language.js";
import { redraw } from "./page.js";
import { icon, saveFile } from "./widgets.js";

export class Files {
  #images = new Map();

  /** `path` is the route under which the files are. The images are kept until `signal` aborts. */
  constructor(client, path, signal) {
    Object.assign(this, { client, path, signal });
    signal.addEventListener("abort", () => this.#images.forEach((url) => url && URL.revokeObjectURL(url)));
  }

  /** A button that saves the file. An image is shown in it, and is first enlarged. */
  view({ file_id, name, media_type }) {
    const isImage = media_type.startsWith("image/") && media_type !== "image/heic"; // few browsers can show that
    const url = isImage && this.#imageUrl(file_id);
    const save = async () => saveFile(await this.#content(file_id), name);
    const onclick = url ? () => ask({ title: name, text: h("img.enlarged", { src: url, alt: name }), confirm: t("Save"), action: save }) : save;
    const content = url ? h("img", { src: url, alt: name }) : [icon("file"), h("span", {}, name)];
    return h("button.file", { key: file_id, type: "button", class: isImage && "image", title: name, onclick }, content);
  }

  async #content(id) {
    return (await this.client.request("GET", `${this.path}/${encodeURIComponent(id)}/content`, { signal: this.signal })).blob();
  }

  #imageUrl(id) {
    if (!this.#images.has(id)) {
      this.#images.set(id, null);
      const keep = (blob) => (this.#images.set(id, URL.createObjectURL(blob)), redraw());
      this.#content(id).then(keep, () => {}); // it is then shown by its name
    }
    return this.#images.get(id);
  }
}
