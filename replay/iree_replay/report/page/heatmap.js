// Where a tensor is wrong. Its colours are those of the histogram beside it.

const HEATMAP = { height: 250, left: 40, bottom: 20, largestCell: 120 };

// Each bar's colour stands at the middle of its decade, and the errors between are blends.
function colour(error) {
  if (!error) return "var(--d0)";
  const place = Math.min(10, Math.max(1, Math.round(8 * (Math.log10(error) + 9.5)) / 8));
  return `color-mix(in oklab, var(--d${Math.floor(place)}), var(--d${Math.ceil(place)}) ${100 * (place % 1)}%)`;
}

// The indices that cell `at` of `cells` covers, as `evidence.py` divides them.
function covered(at, cells, size) {
  const first = Math.floor((at * size) / cells), last = Math.floor(((at + 1) * size) / cells) - 1;
  return first === last ? `${first}` : `${first}–${last}`;
}

function mountHeatmap(node, { rows, columns, cells }) {
  const down = cells.length, across = cells[0].length;
  onWidth(node, (room) => {
    const { left, bottom, largestCell } = HEATMAP;
    const width = Math.min(room - left, across * largestCell), height = Math.min(HEATMAP.height - bottom, down * largestCell);
    const paths = {};
    cells.forEach((line, y) => line.forEach((error, x) => (paths[colour(error)] ??= []).push(`M${x} ${y}h1v1h-1z`)));
    const grid = svg(
      "g",
      { class: Math.min(width / across, height / down) >= 8 ? "ruled" : "", transform: `translate(${left}) scale(${width / across} ${height / down})` },
      ...Object.entries(paths).map(([paint, parts]) => svg("path", { style: `fill: ${paint}`, d: parts.join("") })),
    );
    const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text.toLocaleString("en"));
    const labels = [label(0, left - 6, 10, "end"), label(0, left, height + 15, "start")];
    if (rows > 1) labels.push(label(rows - 1, left - 6, height - 1, "end"));
    if (columns > 1) labels.push(label(columns - 1, left + width, height + 15, "end"));
    node.replaceChildren(svg("svg", { width: room, height: height + bottom, role: "img", "aria-label": "Heat map of the error" }, grid, ...labels));
    grid.onpointerleave = hideTip;
    grid.onpointermove = (event) => {
      const box = grid.getBoundingClientRect();
      const index = (part, count) => Math.min(count - 1, Math.max(0, Math.floor(part * count)));
      const x = index((event.clientX - box.left) / box.width, across), y = index((event.clientY - box.top) / box.height, down);
      const error = cells[y][x];
      const title = error >= 1e9 ? "NaN, infinite or huge" : error ? `error ${number(error)}` : "equal";
      showTip(event, title, `row ${covered(y, down, rows)}, column ${covered(x, across, columns)}`);
    };
  });
}
