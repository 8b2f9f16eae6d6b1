// The bearer token. It lasts as long as the tab, and is only ever sent in a header.

import { fill, h, labelled } from "./dom.js";

// Several servers can share one origin, behind different prefixes.
const KEY = `replaysvc-token:${location.pathname}`;
const PRINTABLE = /^[ -~]+$/;

export const token = () => sessionStorage.getItem(KEY);

export const forgetToken = () => sessionStorage.removeItem(KEY);

/** Takes the token out of an address such as `/#token=abc`, before anyone copies or saves it. */
export function adoptToken() {
  const given = /^#token=(.*)$/.exec(location.hash)?.[1];
  if (given === undefined) return;
  history.replaceState(null, "", "#/");
  // A + is itself here, as in base64, and no space.
  const text = new URLSearchParams(`t=${given.replace(/[+&]/g, encodeURIComponent)}`).get("t");
  if (PRINTABLE.test(text)) sessionStorage.setItem(KEY, text);
}

export function askForToken(root, then) {
  const refused = token() !== null;
  forgetToken();
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, input.value.trim());
    then();
  };
  fill(
    root,
    h(
      "form.card.sign-in",
      { onsubmit: submit },
      h("h1", null, "This server needs a token"),
      h("p.note", null, "A read-only one shows everything. It is kept until this tab closes."),
      labelled("Token", input),
      refused && h("p.bad", { role: "alert" }, "The server did not accept that token."),
      h("button.primary", null, "Open"),
    ),
  );
  input.focus();
}
