// One reply, as it arrives.

import { chunks, request } from "./server.js";

/** `end` will be "done", "stopped" or "failed". */
export const newReply = () => ({
  role: "assistant",
  content: "",
  reasoning: "",
  calls: [],
  note: "Waiting for the first token",
  end: null,
});

/** Fills `turn`, and calls `changed` after each chunk. */
export async function receive(turn, body, signal, changed) {
  const began = performance.now();
  const streamed = { ...body, n: 1, stream: true, stream_options: { include_usage: true } };
  let firstAt, isCutOff, tokens;
  for await (const { choices, usage } of chunks(await request("v1/chat/completions", { body: streamed, signal }))) {
    tokens = usage?.completion_tokens;
    for (const { delta, finish_reason: reason } of choices) {
      turn.content += delta.content ?? "";
      turn.reasoning += delta.reasoning ?? "";
      // A call's first piece names it, and the others continue its arguments.
      for (const { index, ...piece } of delta.tool_calls ?? []) {
        if (index in turn.calls) turn.calls[index].function.arguments += piece.function.arguments;
        else turn.calls[index] = piece;
      }
      isCutOff = reason === "length";
      firstAt ??= performance.now();
      turn.note = "";
    }
    changed();
  }
  const seconds = (performance.now() - firstAt) / 1000;
  turn.end = "done";
  turn.note = [
    `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    `first after ${Math.round(firstAt - began)} ms`,
    tokens > 1 && seconds > 0.05 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
    isCutOff && "cut off at the token limit",
  ]
    .filter(Boolean)
    .join(" · ");
}

/** A call that was cut short may lack part of its arguments, so it is not kept. */
export function cutShort(turn, error) {
  const ending = error ? { end: "failed", note: error.message } : { end: "stopped", note: "Stopped" };
  Object.assign(turn, ending, { calls: [] });
}

export function asMessage({ role, content, images, reasoning, calls, tool_call_id }) {
  if (role === "assistant") return { role, content, reasoning, tool_calls: calls };
  if (!images?.length) return { role, content, tool_call_id };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}
