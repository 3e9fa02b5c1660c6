// Calls to the gateway. Requests and responses are the proto's messages, as JSON.

const TOKEN = "resect-token";

export class Failure extends Error {
  constructor({ status, message, details = [] }) {
    super(message);
    const detail = (type) => details.find((one) => one["@type"].endsWith(`/${type}`));
    this.status = status;
    this.reason = detail("google.rpc.ErrorInfo")?.reason ?? status;
    this.refusal = detail("resect.v1.Refusal");
  }
}

export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

async function post(path, body, signal) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw new Failure((await response.json()).error);
  return response;
}

function failureOf(error, signal) {
  if (error instanceof Failure) return error;
  if (signal?.aborted) return new Failure({ status: "CANCELLED", message: "the call was cancelled" });
  return new Failure({ status: "NO_CONSOLE", message: "the console's own process does not answer" });
}

export async function call(path, body = {}, signal) {
  try {
    return await (await post(path, body, signal)).json();
  } catch (error) {
    throw failureOf(error, signal);
  }
}

/** The items under `field` of every page. */
export async function list(path, field, body = {}) {
  const items = [];
  let page = { next_page_token: "" };
  do {
    page = await call(path, { ...body, page_size: 100, page_token: page.next_page_token });
    items.push(...page[field]);
  } while (page.next_page_token);
  return items;
}

export async function* stream(path, body, signal) {
  try {
    const reader = (await post(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const message of lines.map((line) => JSON.parse(line))) {
        if (message.error) throw new Failure(message.error);
        yield message;
      }
    }
  } catch (error) {
    throw failureOf(error, signal);
  }
}
