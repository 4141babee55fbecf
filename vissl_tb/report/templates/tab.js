// The front end of the tab "Jobs". TensorBoard runs it in an iframe, and the server sends finished HTML.

const REFRESH_MS = 10_000;
const PATIENCE_MS = 20_000;

const banner = Object.assign(document.createElement("p"), { id: "stale", hidden: true, role: "alert" });
const content = document.createElement("div");
let refreshedAt = null;
let isRefreshing = false;

export async function render() {
  document.body.append(banner, content);
  document.body.addEventListener("click", followAnchor);
  followTheme();
  new MutationObserver(followTheme).observe(parent.document.body, { attributeFilter: ["class"] });
  document.addEventListener("visibilitychange", refresh);
  window.addEventListener("resize", () => Date.now() - refreshedAt > REFRESH_MS && refresh()); // the tab is chosen again
  setInterval(refresh, REFRESH_MS);
  await refresh();
}

function followTheme() {
  document.documentElement.className = parent.document.body.classList.contains("dark-mode") ? "dark" : "light";
}

// The iframe has a <base>, so a plain link to "#job-3" would leave the page.
function followAnchor(event) {
  const link = event.target.closest('a[href^="#job-"]');
  if (link) {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  }
}

async function refresh() {
  const isShown = !document.hidden && window.innerHeight > 0;
  if (isRefreshing || (refreshedAt && !isShown)) return;
  isRefreshing = true;
  // A slow answer is still waited for, but the page says that it is old meanwhile.
  const patience = refreshedAt && Date.now() - refreshedAt > 2 * PATIENCE_MS ? 500 : PATIENCE_MS;
  const timer = setTimeout(showTrouble, patience, "TensorBoard has not answered yet");
  try {
    const response = await fetch("jobs", { signal: AbortSignal.timeout(6 * PATIENCE_MS) });
    if (!response.ok) throw new Error(await response.text());
    show(await response.text());
    refreshedAt = Date.now();
    showTrouble("");
  } catch (error) {
    showTrouble(`TensorBoard does not answer (${error.message})`);
  } finally {
    clearTimeout(timer);
    isRefreshing = false;
  }
}

function showTrouble(reason) {
  const since = refreshedAt ? `Out of date since ${new Date(refreshedAt).toLocaleTimeString()}. ` : "";
  Object.assign(banner, { hidden: !reason, textContent: reason && `${since}${reason}.` });
  content.className = reason ? "stale" : "";
}

function show(html) {
  const fresh = document.createElement("div");
  fresh.innerHTML = html;
  for (const link of fresh.querySelectorAll("a[data-runs]")) {
    const address = new URL(parent.location.href);
    address.searchParams.set("runFilter", link.dataset.runs);
    address.searchParams.set("tagFilter", link.dataset.tags);
    address.hash = "timeseries";
    Object.assign(link, { href: address, target: "_top" });
  }
  updateChildren(content, fresh);
}

// Only what differs is touched, so scroll positions, the focus, a selection and open panels stay.
function updateChildren(shown, fresh) {
  const keyOf = (node) => node.id || `${node.nodeName} ${node.classList?.[0]}`;
  const spare = new Map();
  for (const node of shown.childNodes) spare.set(keyOf(node), [...(spare.get(keyOf(node)) ?? []), node]);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const [old, node] of pairs) {
    if (old) update(old, node);
    if (old && old === next) next = next.nextSibling;
    else shown.insertBefore(old ?? node, next);
  }
}

function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  updateChildren(shown, fresh);
}
