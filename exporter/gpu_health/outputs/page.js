// Keeps the status page up to date. Only the parts that differ are changed, so that the reader's selection, focus and
// drag are not lost.
const EVERY_MS = 2000;
const TIMEOUT_MS = 5000;
const main = document.querySelector("main");
const banner = document.getElementById("stale");
const signature = (page) => page.querySelector("main > footer#gpu-health-exporter")?.dataset.key;
const localTime = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit",
  hourCycle: "h23", timeZoneName: "short",
});
let title = document.title;
let answeredAt = Date.now();
let pressed = null; // the element on which a pointer is held down
let timer = null; // null while a request is in progress

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = localTime.format(new Date(time.dateTime));
    time.title = time.dateTime;
  }
}

// Returns a node's children, each under a name that stays the same from one update to the next.
function namedChildren(parent) {
  const counts = new Map();
  return new Map(Array.from(parent.childNodes, (node) => {
    const kind = `${node.nodeName} ${node.id || node.dataset?.key || node.classList?.[0] || ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${kind} ${counts.get(kind)}`, node];
  }));
}

// Changes only the part of a text that differs. Replacing the whole text would clear a selection in it.
function updateText(node, text) {
  const old = node.data;
  const shorter = Math.min(old.length, text.length);
  let start = 0, end = 0;
  while (start < shorter && old[start] === text[start]) start++;
  while (end < shorter - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

function update(node, fresh) {
  // A button is left alone, because it may be showing "Copied".
  if (node.nodeName === "BUTTON" || node.isEqualNode(fresh)) return;
  if (node.nodeType === Node.TEXT_NODE) return updateText(node, fresh.data);
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);

  const old = namedChildren(node);
  const wanted = Array.from(namedChildren(fresh), ([name, child]) => {
    const kept = old.get(name);
    if (kept) update(kept, child);
    old.delete(name);
    return kept ?? child;
  });
  for (const gone of old.values()) gone.remove();

  // Moving a node clears its selection and focus, so a node that is in use stays, and the other nodes move around it.
  const { anchorNode, focusNode } = getSelection();
  const inUse = [anchorNode, focusNode, document.activeElement, pressed];
  let next = node.firstChild;
  for (const child of wanted) {
    if (child.parentNode === node && inUse.some((used) => child.contains(used))) {
      while (next !== child) {
        next = next.nextSibling;
        next.previousSibling.remove();
      }
    }
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

// Returns the element that must keep its place on the screen when something above it grows. When the page is scrolled
// to the top, the verdict keeps its place instead.
function elementToKeepInPlace() {
  const selection = getSelection();
  const used = selection.isCollapsed ? document.activeElement : selection.anchorNode;
  const element = used?.nodeType === Node.TEXT_NODE ? used.parentElement : used;
  const top = main.contains(element) ? element.getBoundingClientRect().top : -1;
  return pressed ?? (scrollY > 0 && top >= 0 && top < innerHeight ? element : null);
}

function show(page) {
  const pin = elementToKeepInPlace();
  const top = pin?.getBoundingClientRect().top;
  showLocalTimes(page);
  update(main, page.querySelector("main"));
  if (pin?.isConnected) scrollBy(0, pin.getBoundingClientRect().top - top);
  title = page.title;
  answeredAt = Date.now();
}

function updateStaleBanner(trouble) {
  const [alarm, since] = banner.children;
  const seconds = Math.round((Date.now() - answeredAt) / 1000);
  const age = seconds < 120 ? `${seconds}s` : seconds < 7200 ? `${Math.round(seconds / 60)}m` : `${Math.round(seconds / 3600)}h`;
  const text = trouble && `Stale: ${trouble}.`;
  // Setting the same text again would make a screen reader repeat it.
  if (alarm.textContent !== text) alarm.textContent = text;
  since.textContent = `This page shows what was true ${age} ago, at ${document.getElementById("as-of").textContent}.`;
  banner.hidden = !trouble;
  document.title = trouble ? `STALE · ${title}` : title;
}

async function refresh() {
  timer = null;
  let trouble = "the exporter does not answer";
  try {
    // location.href may contain a login, and fetch refuses such an address.
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    trouble = `the reply (HTTP ${response.status}) is not the exporter's page`;
    if (response.ok && signature(page)) {
      if (signature(page) !== signature(document)) location.reload();
      else show(page);
      trouble = "";
    }
  } catch {} // `trouble` already describes the step that failed.
  timer = setTimeout(refresh, EVERY_MS);
  updateStaleBanner(trouble);
}

// Browsers offer navigator.clipboard only over HTTPS. Over HTTP, select the command and copy the selection.
async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

main.addEventListener("click", async ({ target }) => {
  if (!target.matches(".command button")) return;
  target.textContent = (await copy(target.previousElementSibling)) ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (target.textContent = "Copy"), 2500);
});
main.addEventListener("pointerdown", ({ target }) => (pressed = target));
for (const name of ["pointerup", "pointercancel", "contextmenu", "blur"]) addEventListener(name, () => (pressed = null));
// Browsers slow or stop the timers of a hidden tab, so refresh as soon as the tab is shown again.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === null) return;
  clearTimeout(timer);
  refresh();
});

showLocalTimes(main);
timer = setTimeout(refresh, EVERY_MS);
