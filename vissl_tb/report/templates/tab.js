// The front end of the tab "Jobs". TensorBoard runs it in an iframe, and the server sends finished HTML.

const REFRESH_MS = 10_000;

export async function render() {
  document.body.addEventListener("click", followAnchor);
  followTheme();
  new MutationObserver(followTheme).observe(parent.document.body, { attributeFilter: ["class"] });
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
  try {
    const isShown = !document.hidden && window.innerHeight > 0;
    if (isShown || !document.querySelector("main")) {
      const response = await fetch("jobs");
      if (!response.ok) throw new Error(await response.text());
      show(await response.text());
    }
  } catch (error) {
    const line = document.querySelector(".eyebrow") ?? document.body;
    line.textContent = `Cannot refresh: ${error.message}`;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

function show(html) {
  if (getSelection().toString()) return; // someone is copying a traceback
  const wasOpen = new Map([...document.querySelectorAll("details")].map((it) => [it.dataset.key, it.open]));
  const { scrollTop = 0, scrollLeft = 0 } = document.querySelector(".scrolls") ?? {};
  document.body.innerHTML = html;
  for (const details of document.querySelectorAll("details")) {
    details.open = wasOpen.get(details.dataset.key) ?? details.open;
  }
  document.querySelector(".scrolls")?.scrollTo(scrollLeft, scrollTop);
  for (const link of document.querySelectorAll("a[data-run-filter]")) {
    const address = new URL(parent.location.href);
    address.searchParams.set("runFilter", link.dataset.runFilter);
    address.hash = "timeseries";
    Object.assign(link, { href: address, target: "_top" });
  }
}
