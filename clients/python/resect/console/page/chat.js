// One question to the base weights and to the current ones. Each side has a conversation of its own.

import { call } from "./api.js";
import { byId, el, empty, fill, sentence } from "./dom.js";

const NEW_TOKENS = 64;
const SIDES = [
  { base: true, tone: "plain", name: "Base" },
  { base: false, tone: "good", name: "Current" },
];

const form = byId("chat");
const turns = byId("turns");
let conversations = [];
let revision = null;

export function clearChat() {
  conversations = SIDES.map(() => []);
  fill("turns", empty("Ask about a target to see what the base model says, and what the current weights say."));
}

/** An answer from before an edit would hand the target back to the model, so each revision starts afresh. */
export function followRevision(number) {
  if (number !== revision && conversations.some((messages) => messages.length)) {
    conversations = SIDES.map(() => []);
    turns.append(el("p.note.break", `Revision ${number}: the conversation starts afresh.`));
  }
  revision = number;
}

async function ask(text, chatting) {
  const cells = SIDES.map(({ tone, name }) => el(`div.${tone}`, el("h3", name), el("p.note", "Writing…")));
  const turn = el("div.turn", el("p.text", text), cells);
  turns.querySelector(".empty")?.remove();
  turns.append(turn);
  turns.scrollTop = turns.scrollHeight;
  const said = { role: "user", content: text };
  const answers = SIDES.map(async ({ base, name }, side) => {
    const messages = conversations[side];
    const question = chatting ? { messages: [...messages, said] } : { prompt: text };
    try {
      const { completion, revision } = await call("probe", { ...question, base, max_new_tokens: NEW_TOKENS });
      if (chatting) messages.push(said, { role: "assistant", content: completion });
      const answer = completion.trim() ? el("p.text", completion.trim()) : el("p.note", "It wrote nothing.");
      cells[side].replaceChildren(el("h3", base ? name : `${name} · revision ${revision}`), answer);
    } catch (failure) {
      cells[side].lastChild.replaceWith(el("p.text.toned.bad", `${sentence(failure.message)}.`));
    }
  });
  await Promise.all(answers);
  turns.scrollTop += turn.getBoundingClientRect().top - turns.getBoundingClientRect().top;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  const { text, mode } = Object.fromEntries(new FormData(form));
  form.elements.text.value = "";
  form.ariaBusy = true;
  await ask(text, mode === "chat");
  form.ariaBusy = false;
};
form.elements.mode.onchange = ({ target }) => {
  form.elements.text.placeholder = target.value === "chat" ? "Ask both models" : "A text for both to continue";
};
byId("chat-clear").onclick = clearChat;
