// The API's description, from openapi.json: each route with a body to try, and each body's fields.

import { byId, element } from "./dom.js";
import { askForKey, pieces, request, send } from "./server.js";

const LONGEST_SHOWN = 100_000; // characters of a reply

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...[cell].flat())));
  return element("table", "", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return [Object.assign(element("a", "", name), { href: `#${name}` })];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((each, index) => [index ? " or " : "", ...typeOf(each)]);
  if (schema.enum) return [schema.enum.map((value) => JSON.stringify(value)).join(" or ")];
  if (Object.keys(schema.items || {}).length) return ["array of (", ...typeOf(schema.items), ")"];
  return [schema.type ?? "anything"];
}

function fieldsCard([name, { properties = {}, required = [] }]) {
  const rows = Object.entries(properties).map(([field, schema]) => {
    const usual = schema.default == null ? "" : JSON.stringify(schema.default);
    return [element("span", "code", field), typeOf(schema), required.includes(field) ? "required" : usual];
  });
  const card = element("section", "card", element("h2", "", name), table(["Field", "Type", "Default"], rows));
  return Object.assign(card, { id: name });
}

/** With several models, a sample names the first that suits its route. */
function modelFor(path, models) {
  const purpose = /audio/.test(path) ? "transcribe" : /embed|pool|classify|score|rerank/.test(path) ? "pool" : "generate";
  return models.length > 1 ? models.find((model) => model.purpose === purpose)?.name : undefined;
}

function routeEntry(path, method, { summary, requestBody }, models) {
  const [type, content] = Object.entries(requestBody?.content ?? {})[0] ?? [];
  const address = Object.assign(element("input", "code"), { value: path, ariaLabel: "Path" });
  const body = Object.assign(element("textarea", "code"), { ariaLabel: "Body", spellcheck: false });
  const file = Object.assign(element("input"), { type: "file", ariaLabel: "File" });
  const output = element("pre", "code text");
  const sample = content?.example ?? {};
  body.value = JSON.stringify("model" in sample ? { ...sample, model: modelFor(path, models) ?? models[0].name } : sample, null, 2);
  body.rows = body.value.split("\n").length;
  const isForm = type === "multipart/form-data";
  const form = element(
    "form",
    "",
    ...(content ? [element("div", "", "Body: ", ...typeOf(content.schema)), body] : []),
    ...(isForm ? [file] : []),
    element("div", "row", address, element("button", "primary", "Send")),
    output,
  );
  let running;
  form.onsubmit = async (event) => {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    output.textContent = "Waiting…";
    try {
      const sent = isForm ? asForm(body.value, file) : content && body.value;
      // The path is taken from the page's own folder, so the key goes to no other server.
      const response = await send(method, `./${address.value.replace(/^\//, "")}`, sent, signal);
      output.textContent = `HTTP ${response.status}\n`;
      for await (const piece of pieces(response)) {
        output.append(piece.slice(0, Math.max(LONGEST_SHOWN - output.textContent.length, 0)));
      }
    } catch (error) {
      if (!signal.aborted) output.textContent = error.message;
    }
  };
  const title = element("summary", "", element("span", "code", `${method} ${path}`), " ", element("span", "", summary));
  return element("details", "route", title, form);
}

function asForm(json, { files: [file] }) {
  const form = new FormData();
  for (const [name, value] of Object.entries(JSON.parse(json))) form.set(name, value);
  if (file) form.set("file", file);
  return form;
}

async function show() {
  try {
    const [{ paths, components }, { models }] = await Promise.all(
      ["openapi.json", "page/status"].map(async (path) => (await request(path)).json()),
    );
    const routes = Object.entries(paths).flatMap(([path, operations]) =>
      Object.entries(operations).map(([method, operation]) => routeEntry(path, method.toUpperCase(), operation, models)),
    );
    const cards = Object.entries(components.schemas).map(fieldsCard);
    byId("reference").replaceChildren(element("section", "card", element("h2", "", "Routes"), ...routes), ...cards);
    byId(location.hash.slice(1))?.scrollIntoView();
  } catch (error) {
    if (error.status === 401) askForKey().then(show);
    else byId("reference").replaceChildren(element("p", "note error", error.message));
  }
}

show();
