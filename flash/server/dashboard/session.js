// Keeps the key: for this tab, or on request for this browser. It is never a cookie, so no other site can act with it.

const NAME = "flash-key";
const ANSWER_MS = 150;
const tabs = new BroadcastChannel(NAME);

export const key = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

export function keep(value, lasting = false) {
  (lasting ? localStorage : sessionStorage).setItem(NAME, value);
}

export function forget() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
}

export function signOut() {
  tabs.postMessage({ signedOut: true });
  forget();
  location.reload();
}

// `flash dashboard` puts the key in the fragment, which a browser sends to no server.
export function takeKeyFromAddress() {
  if (!location.hash.startsWith("#key=")) return false;
  const given = new URLSearchParams(location.hash.slice(1));
  keep(given.get("key"));
  history.replaceState(null, "", `#${given.get("to") ?? "/"}`);
  return true;
}

// A link that is opened in a new tab starts with no storage.
export async function askOtherTabs() {
  tabs.postMessage({ asking: true });
  await new Promise((done) => setTimeout(done, ANSWER_MS));
}

tabs.onmessage = ({ data }) => {
  if (data.asking && key()) tabs.postMessage({ key: key() });
  if (data.key && !key()) keep(data.key);
  if (data.signedOut) {
    forget();
    location.reload();
  }
};
