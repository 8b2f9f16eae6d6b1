// What an empty store or dataset shows: how to post a first episode to this very server.

import { h } from "../lib/dom.js";
import { BASE, episodePath } from "../lib/server.js";
import { token } from "../lib/token.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The token itself is never shown: someone may be looking on.
function curl(name) {
  const step = { obs: [0, 1], action: 1, reward: 0.5, next_obs: [1, 0], terminated: true };
  return [
    `curl -fsS ${shellWord(`${BASE}${episodePath(name, "first")}/transitions?offset=0`)}`,
    token() && '-H "Authorization: Bearer $REPLAYSVC_TOKEN"',
    `-d ${shellWord(JSON.stringify({ transitions: [step] }))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

// Its fields are those that the transition above makes, so either snippet can follow the other.
function python(name) {
  const url = JSON.stringify(BASE.href.slice(0, -1));
  return `${token() ? "import os\n" : ""}import numpy as np
from replaysvc_client import connect

with connect(${url}${token() ? ', os.environ["REPLAYSVC_TOKEN"]' : ""}) as client:
    client.dataset(${JSON.stringify(name)}).add_episode({
        "obs": np.random.rand(50, 2).astype(np.float32),
        "action": np.random.rand(50).astype(np.float32),
        "reward": np.random.rand(50).astype(np.float32),
        "is_terminal": np.arange(50) == 49,
    })`;
}

function snippet(title, text) {
  const code = h("pre", { tabindex: 0, "aria-label": title }, text);
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(code);
    // Only https and localhost have a clipboard. Elsewhere the text is left selected.
    const copied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    target.textContent = copied ? "Copied" : "Selected";
  };
  return [
    h("div.spread", null, h("h3", null, title), h("button.quiet", { onclick: copy }, "Copy")),
    code,
  ];
}

export function welcome(title, name, mayWrite) {
  if (!mayWrite) return h("p.card.nothing", null, `${title}.`);
  return h(
    "section.card.welcome",
    null,
    h("h2", null, title),
    h("p.note", null, "Post an episode in either way, and it appears here."),
    snippet("From Python", python(name)),
    snippet("From a shell", curl(name)),
  );
}
