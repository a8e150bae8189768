const MLIR_TOKENS = /(%[\w$.#-]+)|((?:!\w+\.v)?tensor<[^<>]*>|\b(?:[su]?i|b?f)\d+\b|\bindex\b)|((?<![\w!#.])[a-z_]+\.[a-z_.0-9]+)|("[^"\n]*")/;

function highlight(node) {
  // Splitting gives the text between tokens, then each of the four groups, in turn.
  const styles = [null, "value", "type", "operation", "string"];
  const parts = node.textContent.split(MLIR_TOKENS);
  if (parts.length > 50000) return;
  node.replaceChildren();
  parts.forEach((part, at) => part && node.append(at % 5 ? html("span", { class: styles[at % 5] }, part) : part));
}

function mountReport(article) {
  const holder = article.querySelector("script");
  if (!holder) return;
  const data = JSON.parse(holder.textContent), rows = unpackDispatches(data);
  holder.remove();
  const pick = rows.length && mountTable(article.querySelector(".dispatches"), rows);
  for (const node of article.querySelectorAll(".chart")) mountChart(node, rows, pick);
  for (const node of article.querySelectorAll(".heatmap")) mountHeatmap(node, data.maps[node.dataset.map]);
  article.querySelectorAll(".ir, .source code").forEach(highlight);
}

// A matrix may hold thousands of reports, so each is drawn when it is first opened.
function mountVisible() {
  hideTip();
  const article = document.querySelector("article:not(.cell)") ?? document.getElementById(location.hash.slice(1));
  if (article?.matches("article")) mountReport(article);
}

addEventListener("hashchange", mountVisible);
mountVisible();

document.querySelector(".matrix input")?.addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  for (const row of document.querySelectorAll(".matrix tbody tr")) {
    row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
  }
});
