// Text enters the page only as text nodes: nothing here, or anywhere, parses a string as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(label, action, className = "quiet") {
  return Object.assign(element("button", className, label), { type: "button", onclick: action });
}

export function copyButton(text) {
  const made = button("Copy", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else {
      // Browsers give the clipboard only to localhost and https.
      const box = Object.assign(element("textarea"), { value: text() });
      made.after(box);
      box.select();
      document.execCommand("copy");
      box.remove();
      made.focus();
    }
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy"), 1500);
  }, "quiet copy");
  return made;
}

/** Wraps `draw` to run only when its values change, so that a selection or a menu survives a poll. */
export function onChange(draw) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values);
    if (now !== last) draw(...values);
    last = now;
  };
}
