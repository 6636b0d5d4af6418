// Reads what is typed or pasted under "Where would it go?": a body, a curl command, or else a user's message.

const BODY_FIELD = /["“](messages?|prompt|input|model|role)\\?["”]\s*:/;
const SHELL_START = /^(\$ |curl\b|-d\b|--data|--json|\$?['"]\s*[{[])/;
const SHELL_WORD = /(?:'[^']*'|"(?:\\[^]|[^"\\])*"|\\[^]|[^\s'"\\])+/g;
const SHELL_PART = /'([^']*)'|"((?:\\[^]|[^"\\])*)"|\\([^])/g;
const ROUTE = /\/v1\/(chat\/completions|completions|responses|messages)\b/;

function shellWords(text) {
  const unquoted = (_, single, double, escaped) => single ?? double?.replace(/\\(["\\$`])/g, "$1") ?? escaped;
  return (text.replace(/\\\r?\n/g, " ").match(SHELL_WORD) ?? []).map((word) => word.replace(SHELL_PART, unquoted));
}

/** Gives the `body` to explain, its `path` if the text names one, and `isMessage` if the text was taken for prose. */
function readPasted(text, model) {
  const isCommand = /^(\$ )?curl\s.*(-d|--data|--json|:\/\/)/s.test(text);
  if (!isCommand && !BODY_FIELD.test(text) && !/^['"]?\{\s*\\?["'“}]/.test(text)) {
    return { body: JSON.stringify({ model, messages: [{ role: "user", content: text }] }), isMessage: true };
  }
  const words = SHELL_START.test(text) ? shellWords(text) : [text];
  const bodies = words.map((word) => word.replace(/^(-d|--data[\w-]*=|--json=)/, "")).filter((word) => /^\s*[{[]/.test(word));
  let parsed;
  try {
    parsed = JSON.parse(bodies[0]);
  } catch {
    const part = isCommand ? "The command has no body that is valid JSON" : "This looks like a request's body, but is not valid JSON";
    throw new Error(`${part}. Paste all of it, from its first { to its last }.`);
  }
  const path = isCommand ? words.find((word) => !bodies.includes(word) && ROUTE.test(word))?.match(ROUTE)[0] : undefined;
  return { body: Array.isArray(parsed) ? JSON.stringify({ model, messages: parsed }) : bodies[0], path };
}
