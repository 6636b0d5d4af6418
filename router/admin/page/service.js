// The top of the page: whether requests are being served, and a request to try while none are.

const SERVICE = {
  serving: ["Serving", "good"],
  idle: ["Ready", "good"],
  starting: ["Starting", "busy"],
  held: ["Held", "warn"],
  refusing: ["Refusing", "warn"],
  failing: ["Failing", "bad"],
  no_worker: ["Not serving", "bad"],
};

function showService({ service, notices }) {
  const [word, kind] = SERVICE[service.state];
  const others = notices.filter((each) => !["requests", "no_worker"].includes(each.kind));
  const kindOf = ({ level }) => (level === "fault" ? "bad" : "warn");
  show("service", notice(kind, service.title, service.text));
  show("notices", others.map((each) => notice(kindOf(each), each.title, each.text)));
  const trouble = kind === "good" && others.length ? kindOf(others[0]) : null;
  show("health", trouble ? pill(`${word}, with ${trouble === "bad" ? "faults" : "warnings"}`, trouble) : pill(word, kind));
}

/** A router that listens on every address names none, so clients reach it where this page came from. */
function inferenceUrl({ url }) {
  return url.replace(/\/\/(0\.0\.0\.0|\[::\])/, `//${location.hostname}`);
}

const readyModel = ({ workers }) => workers.find((worker) => worker.state === "ready")?.model ?? undefined;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function showExample(report) {
  $("first").hidden = report.service.state !== "idle";
  const body = { model: readyModel(report), messages: [{ role: "user", content: "Name three rivers." }], max_tokens: 32 };
  const lines = [
    `curl ${shellQuoted(`${inferenceUrl(report)}/v1/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    report.needs_key && '-H "Authorization: Bearer $KEY"',
    `-d ${shellQuoted(JSON.stringify(body))}`,
  ];
  show("example", lines.filter(Boolean).join(" \\\n  "));
}

/** Only a secure page may write to the clipboard, so the text is selected too. */
function copyExample() {
  getSelection().selectAllChildren($("example"));
  navigator.clipboard?.writeText($("example").textContent).catch(() => {});
}
