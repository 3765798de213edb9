// What the browser shows of a page: its title, and the choices in its address, so that a link leads to the same view.

export function setTitle(title) {
  document.title = `${title} · Flash`;
}

export function remember(choices) {
  const query = new URLSearchParams(Object.entries(choices).filter(([, value]) => value)).toString();
  history.replaceState(history.state, "", `${location.hash.split("?")[0] || "#/"}${query && `?${query}`}`);
}
