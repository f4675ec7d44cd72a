// Calls the gateway with the visitor's key. Each error that it throws has a message in plain words.

export const PHASES = ["queue", "prefill", "transfer", "decode", "failover"];

export class PlainError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// The gateway's message for a lost router is written for a terminal, and ends with gRPC's own text.
export function errorFrom(body, status = 0) {
  const message = body?.error?.message ?? `The gateway, or a proxy before it, answered with status ${status}.`;
  const noRouter = message.startsWith("No router answers") || status === 504;
  return new PlainError(noRouter ? "No router answers." : message, status);
}

export async function call(route, options) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", "X-Kvbaton-Page": "1" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(route, { headers, ...options }).catch(() => {
    throw new PlainError("The gateway does not answer.");
  });
  if (response.ok) return response;
  throw errorFrom(await response.json().catch(() => null), response.status);
}
