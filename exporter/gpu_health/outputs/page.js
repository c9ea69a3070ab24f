// Swaps in the new page, so that the scroll position stays and a silent exporter can be said to be.
async function refresh() {
  let answered = false;
  try {
    const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(5000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    answered = response.ok;
    // Someone who has selected a command is about to copy it.
    if (answered && getSelection().isCollapsed) {
      document.querySelector("main").replaceWith(page.querySelector("main"));
      document.title = page.title;
    }
  } catch {}
  document.getElementById("silent").hidden = answered;
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
