// Keeps how far each page was scrolled, for Back and Forward.

const places = new Map();
let shownEntry = null;

history.scrollRestoration = "manual"; // The browser would restore it before the page has its data.

export function leavePlace() {
  places.set(shownEntry, scrollY);
  shownEntry = null;
}

// Returns whether this entry of the history has been shown before.
export function returnToPlace() {
  shownEntry = history.state?.entry ?? Math.random();
  history.replaceState({ entry: shownEntry }, "");
  if (places.has(shownEntry)) scrollTo(0, places.get(shownEntry));
  return places.has(shownEntry);
}
