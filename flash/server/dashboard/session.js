// Keeps the key: for this tab, or on request for this browser. It is never a cookie, so no other site can act with it.

const KEY = "flash-key";
// Each sign-out changes this mark. A tab that was away then, and heard nothing, finds that its key has an older one.
const MARK = "flash-signed-out";
const ANSWER_MS = 150;
const tabs = new BroadcastChannel(KEY);

// Only this tab changes it, so what the tab shows always belongs to the name above it.
let own = stored();
let ownMark = mark();
let usedAt = 0;
let onAnswer = () => {};

export const key = () => own;

function mark() {
  return localStorage.getItem(MARK) ?? "";
}

function stored() {
  if ((sessionStorage.getItem(MARK) ?? "") !== mark()) sessionStorage.clear();
  return sessionStorage.getItem(KEY);
}

export function keep(value, isLasting = false) {
  own = value;
  ownMark = mark();
  sessionStorage.setItem(KEY, own);
  sessionStorage.setItem(MARK, ownMark);
  if (isLasting) localStorage.setItem(KEY, own);
}

// For a key that the server refuses. Another that this browser keeps stays.
export function forget() {
  if (localStorage.getItem(KEY) === own) localStorage.removeItem(KEY);
  sessionStorage.clear();
  own = null;
}

export function signOut() {
  localStorage.removeItem(KEY);
  localStorage.setItem(MARK, `${Date.now()} ${Math.random()}`);
  leaveIfSignedOut();
}

// `flash dashboard` puts the key in the fragment, which a browser sends to no server.
export function takeKeyFromAddress() {
  if (!location.hash.startsWith("#key=")) return null;
  const given = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", `#${given.get("to") ?? "/"}`);
  return given.get("key");
}

// A link that is opened in a new tab starts with no storage. It gets the key of the tab that was used last, which
// is the one that it came from, or else the browser's. `onLate` is called if a tab answers only afterwards.
export async function findKey(onLate) {
  const question = Math.random();
  const answers = [];
  const fits = (answer) => answer.question === question && answer.mark === mark();
  onAnswer = (answer) => answers.push(answer);
  tabs.postMessage({ asking: question });
  await new Promise((done) => setTimeout(done, ANSWER_MS));
  const [latest] = answers.filter(fits).sort((a, b) => b.usedAt - a.usedAt);
  const found = latest?.key ?? localStorage.getItem(KEY);
  if (found && !own) keep(found);
  onAnswer = (answer) => {
    if (own || found || !fits(answer)) return;
    onAnswer = () => {};
    keep(answer.key);
    onLate();
  };
}

// Also where a later page of this tab has signed in with another key.
function leaveIfSignedOut() {
  if (own === stored()) return;
  own = null;
  document.body.hidden = true;
  location.reload();
}

tabs.onmessage = ({ data }) => {
  if (data.asking && own) tabs.postMessage({ question: data.asking, key: own, mark: ownMark, usedAt });
  if (data.key) onAnswer(data);
};
for (const type of ["storage", "pageshow"]) addEventListener(type, leaveIfSignedOut);
for (const type of ["pointerdown", "keydown"]) addEventListener(type, () => (usedAt = Date.now()), { capture: true });
