// The message that is being written: its text, its attachments, and the notice above it.

import { button, byId, element } from "./dom.js";
import { chosenModel, speechModel } from "./models.js";
import { request } from "./server.js";
import { picture } from "./transcript.js";

const box = byId("message");
let images = [];

export const draft = () => ({ role: "user", content: box.value, images });

export function setDraft(content, attached) {
  [box.value, images] = [content, attached];
  const chip = (image) => {
    const remove = button("×", () => {
      setDraft(box.value, images.filter((other) => other !== image));
      box.focus();
    });
    remove.ariaLabel = `Remove ${image.name}`;
    return element("span", "chip", picture(image), remove);
  };
  byId("attached").replaceChildren(...images.map(chip));
}

/** Puts a message that got no reply back, ahead of whatever has been typed since. */
export function giveBack({ content, images: attached }) {
  setDraft([content, box.value].filter(Boolean).join("\n\n"), [...attached, ...images]);
}

export function notify(kind = "", ...children) {
  byId("notice").className = `note ${kind}`;
  byId("notice").replaceChildren(...children);
}

async function attach(files) {
  notify();
  try {
    for (const file of files) await (file.type.startsWith("image/") ? addImage(file) : addSpeech(file));
  } catch (error) {
    notify("error", error.message);
  }
  box.focus();
}

async function addImage(file) {
  if (chosenModel().takes_images === false) throw new Error(`${byId("model").value} takes no images.`);
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  setDraft(box.value, [...images, { name: file.name, url: reader.result }]);
}

/** A recording becomes text in the box, where it can be checked before it is sent. */
async function addSpeech(file) {
  if (!/^(audio|video)\//.test(file.type)) throw new Error(`${file.name} is neither an image nor a recording.`);
  const model = speechModel();
  if (!model) throw new Error("A recording needs a speech model, such as Whisper, and this server has none.");
  const body = new FormData();
  body.set("model", model.name);
  body.set("file", file);
  notify("", `${model.name} is transcribing ${file.name}…`);
  const { text } = await (await request("v1/audio/transcriptions", { body })).json();
  setDraft([box.value, text.trim()].filter(Boolean).join("\n"), images);
  notify("", text.trim() ? "" : `No speech was heard in ${file.name}.`);
}

function attachFrom(event, { files }) {
  if (!files.length || box.disabled) return;
  event.preventDefault();
  attach([...files]);
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be chosen again
});
box.addEventListener("paste", (event) => event.clipboardData.getData("text") || attachFrom(event, event.clipboardData));
byId("chat").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
byId("chat").addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
