// The table of dispatches. Only the rows in view exist; two spacers stand for the others.

const ROW_HEIGHT = 30, ROWS_DRAWN = 120;
const STATUSES = ["unpaired", "identical", "close", "inherited", "differs", "introduced"];
const numeric = (title, value, text = number) => ({ title, value, text, style: "n" });
const COLUMNS = [
  { title: "Id", value: (row) => row.id, style: "n id" },
  { title: "Call", value: (row) => row.call, text: (call) => String(call ?? "–"), style: "n id" },
  { title: "Kernel", value: (row) => row.name, style: "name" },
  { title: "Location", value: (row) => row.location, style: "location" },
  { title: "Status", value: (row) => STATUSES.indexOf(row.status), text: (at) => STATUSES[at], style: "status" },
  numeric("Own error", (row) => row.own?.scaled),
  numeric("Error", (row) => row.total?.scaled),
  numeric("Allowed", (row) => row.total?.allowed),
  numeric("Max abs", (row) => row.total?.absolute),
  numeric("Wrong", (row) => row.total?.wrong, share),
  numeric("Gain", (row) => row.gain),
];
const collator = new Intl.Collator("en", { numeric: true });

function tableRow(row, picked) {
  const cells = COLUMNS.map(({ value, text = String, style }) => {
    if (style === "status") return html("td", { class: `status ${row.status}` }, html("i"), row.status);
    return html("td", { class: style }, text(value(row)));
  });
  const title = [row.name, row.location, row.type, row.explanation].filter(Boolean).join("\n");
  return html("tr", { class: `${row.status}${picked ? " picked" : ""}`, "data-id": row.id, title }, ...cells);
}

// What was not measured comes last in either direction.
function byColumn({ value }, sign) {
  return (first, second) => {
    const a = value(first), b = value(second);
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  };
}

// Returns a function that brings one dispatch into view.
function mountTable(section, rows) {
  const [search, scroller, head, body, hint] = ["input", ".scroll", "thead", "tbody", ".hint"].map((each) => section.querySelector(each));
  const chips = [...section.querySelectorAll(".chips button")];
  let column = COLUMNS[0], sign = 1, listed = rows, picked = null, drawnFrom = null;

  function draw(top = scroller.scrollTop) {
    const from = Math.max(0, Math.floor(top / ROW_HEIGHT / 40) * 40 - 40);
    if (from === drawnFrom) return;
    drawnFrom = from;
    const drawn = listed.slice(from, from + ROWS_DRAWN);
    const spacer = (count) => (count > 0 ? [html("tr", { "aria-hidden": true, style: `height: ${count * ROW_HEIGHT}px` })] : []);
    body.replaceChildren(...spacer(from), ...drawn.map((row) => tableRow(row, row === picked)), ...spacer(listed.length - from - drawn.length));
  }

  function update(inView) {
    const words = search.value.toLowerCase().split(/\s+/);
    const statuses = chips.filter((chip) => chip.ariaPressed === "true").map((chip) => chip.value);
    const matches = (row) => {
      const text = `${row.id} ${row.name} ${row.location} ${row.status}`.toLowerCase();
      return words.every((word) => text.includes(word)) && (!statuses.length || statuses.includes(row.status));
    };
    listed = rows.filter(matches).sort(byColumn(column, sign));
    headers.forEach((header, at) => (header.ariaSort = COLUMNS[at] !== column ? null : sign > 0 ? "ascending" : "descending"));
    hint.textContent = `${listed.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} dispatches`;
    const top = Math.max(0, listed.indexOf(inView) - 3) * ROW_HEIGHT;
    drawnFrom = null;
    draw(top);
    scroller.scrollTop = top;
  }

  const headers = COLUMNS.map((each) => {
    const header = html("th", { class: each.style }, html("button", { type: "button" }, each.title));
    header.onclick = () => {
      // The largest errors and the worst status are what one sorts for.
      sign = each === column ? -sign : ["n", "status"].includes(each.style) ? -1 : 1;
      column = each;
      update();
    };
    return header;
  });
  head.append(html("tr", {}, ...headers));
  for (const chip of chips) {
    chip.onclick = () => {
      chip.ariaPressed = String(chip.ariaPressed !== "true");
      update();
    };
  }
  search.oninput = () => update();
  scroller.onscroll = () => draw();
  update(rows.find((row) => row.status === "introduced" || row.status === "differs"));

  return (row) => {
    picked = row;
    if (!listed.includes(row)) {
      search.value = "";
      for (const chip of chips) chip.ariaPressed = "false";
    }
    update(row);
  };
}
