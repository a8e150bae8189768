// Error against dispatch order. Each series is one path, so that 10,000 points cost little.

const CHART = { left: 50, right: 14, top: 22, bottom: 26, lane: 24, maxDecades: 14 };

// A log scale, with a lane below for no error and, where needed, one above for NaN and infinity.
function errorScale(rows, height) {
  let least = Infinity, most = 0, infinite = false;
  for (const row of rows) {
    for (const value of [row.total?.scaled, row.total?.allowed, row.own?.scaled]) {
      if (value === Infinity) infinite = true;
      else if (value > 0) [least, most] = [Math.min(least, value), Math.max(most, value)];
    }
  }
  if (!most) [least, most] = [1e-3, 1];
  // Garbage can be 1e38 times too large, which would flatten all the rest.
  const high = Math.min(Math.ceil(Math.log10(most)), 6);
  const low = Math.max(Math.min(Math.floor(Math.log10(least)), high - 3), high - CHART.maxDecades);
  const zero = height - CHART.bottom - 8;
  const bottom = zero - CHART.lane, top = CHART.top + (infinite ? CHART.lane : 0);
  const y = (value) => {
    if (value === 0) return zero;
    if (value === Infinity) return CHART.top;
    const part = (Math.log10(value) - low) / (high - low);
    return (bottom - Math.min(1, Math.max(0, part)) * (bottom - top)).toFixed(1);
  };
  const ticks = [[0, "0"]];
  for (let power = high; power >= low; power -= (bottom - top) / (high - low) < 18 ? 2 : 1) {
    ticks.push([10 ** power, (power === high && most > 10 ** high ? "≥" : "") + (power ? `1e${power}` : "1")]);
  }
  if (infinite) ticks.push([Infinity, "NaN, inf"]);
  return { y, ticks, zero };
}

function tickStep(span, room) {
  const rough = Math.max(1, span / room), unit = 10 ** Math.floor(Math.log10(rough));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
}

function drawChart(rows, width, height) {
  const { y, ticks, zero } = errorScale(rows, height);
  const first = rows[0].id, step = (width - CHART.left - CHART.right) / rows.length;
  const x = (row, offset = 0.5) => (CHART.left + (row.id - first + offset) * step).toFixed(1);
  const picture = svg("svg", { width, height, role: "img", "aria-label": "Error by dispatch" });
  const add = (tag, attributes, ...children) => picture.appendChild(svg(tag, attributes, ...children));
  const path = (name, parts, size) => add("path", { class: name, d: parts.join(""), ...(size && { "stroke-width": size }) });
  const dots = (name, which, value, size) => path(`dots ${name}`, which.map((row) => `M${x(row)} ${y(value(row))}h0`), size);

  const bounded = rows.filter((row) => row.total?.allowed);
  const follows = (list, at) => at > 0 && list[at - 1].id === list[at].id - 1;
  path("band", bounded.map((row) => `M${x(row, 0)} ${zero}V${y(row.total.allowed)}H${x(row, 1)}V${zero}z`));
  for (const [value, label] of ticks) {
    path("grid", [`M${CHART.left} ${y(value)}H${width - CHART.right}`]);
    add("text", { x: CHART.left - 6, y: y(value), dy: "0.32em", "text-anchor": "end" }, label);
  }
  const every = tickStep(rows.length, width / 80);
  for (const row of rows.filter((each) => each.id % every === 0)) {
    add("text", { x: x(row), y: height - 10, "text-anchor": "middle" }, row.id.toLocaleString("en"));
  }
  path("tolerance", bounded.map((row, at) => `${follows(bounded, at) ? "L" : "M"}${x(row, 0)} ${y(row.total.allowed)}H${x(row, 1)}`));

  const size = Math.min(7, Math.max(2.5, step * 0.6));
  const compared = rows.filter((row) => row.total), culprits = rows.filter((row) => row.status === "introduced");
  const guilt = (row) => (row.own ?? row.total).scaled;
  if (step > 1) path("total", compared.map((row, at) => `${follows(compared, at) ? "L" : "M"}${x(row)} ${y(row.total.scaled)}h0`));
  dots("total", compared.filter((row) => row.total.within), (row) => row.total.scaled, size * 0.7);
  dots("inherited", compared.filter((row) => !row.total.within), (row) => row.total.scaled, size);
  dots("own", rows.filter((row) => row.own), (row) => row.own.scaled, size);
  dots("halo", culprits.slice(0, 100), guilt, 18);
  dots("introduced", culprits, guilt, culprits.length > 100 ? size : 9);
  if (culprits.length) {
    // To the left, where there is room, the error is still small.
    const [row] = culprits, flip = x(row) > CHART.left + 110;
    const place = { x: x(row), y: y(guilt(row)), dx: flip ? -13 : -6, dy: flip ? 4 : -12, "text-anchor": flip ? "end" : "start" };
    add("text", { class: "label", ...place }, `dispatch ${row.id}`);
  }
  const cursor = add("rect", { class: "cursor", y: CHART.top - 8, height: zero - CHART.top + 16, width: 0 });
  return {
    picture,
    // Where many share a pixel, a culprit is the one meant.
    rowAt(event) {
      const at = (event.clientX - picture.getBoundingClientRect().left - CHART.left) / step;
      const near = culprits.find((row) => Math.abs(row.id - first + 0.5 - at) * step < 4);
      return near ?? rows[Math.min(rows.length - 1, Math.max(0, Math.floor(at)))];
    },
    mark(from, to) {
      fill(cursor, from ? { x: x(from, 0), width: Math.max(1, (to.id - from.id + 1) * step) } : { width: 0 }, []);
    },
  };
}

function describeErrors(label, errors) {
  return errors && `${label} ${number(errors.scaled)}${errors.allowed ? `, allowed ${number(errors.allowed)}` : ""}`;
}

function mountChart(node, rows, onPick) {
  let view, shown = rows, anchor = null;
  const ordered = (a, b) => (a.id < b.id ? [a, b] : [b, a]);
  const draw = () => {
    view = drawChart(shown, node.clientWidth, rows.length < 8 ? 200 : 290);
    node.replaceChildren(view.picture);
  };
  onWidth(node, draw);
  node.onpointerdown = (event) => {
    anchor = { row: view.rowAt(event), x: event.clientX };
    node.setPointerCapture(event.pointerId);
  };
  node.onpointermove = (event) => {
    const row = view.rowAt(event);
    view.mark(...ordered(anchor?.row ?? row, row));
    const errors = [describeErrors("own error", row.own), describeErrors("with inherited", row.total)];
    showTip(event, `${row.id} ${row.name}`, `${row.status} ${row.location}`, ...errors);
  };
  node.onpointerup = (event) => {
    if (!anchor) return;
    const [from, to] = ordered(anchor.row, view.rowAt(event));
    if (Math.abs(event.clientX - anchor.x) < 6 || from === to) {
      onPick(anchor.row);
    } else {
      shown = rows.slice(from.id, to.id + 1);
      draw();
    }
    anchor = null;
  };
  node.onpointerleave = () => {
    anchor = null;
    view.mark();
    hideTip();
  };
  node.ondblclick = () => {
    shown = rows;
    draw();
  };
}
