// The files of this folder are joined into one script. Text reaches the page as text nodes only.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// As `phrases.number` and `phrases.share`.
function number(value) {
  if (value == null) return "–";
  if (value === Infinity) return "inf";
  if (value === 0 || (value >= 0.01 && value < 1000)) return String(Number(value.toPrecision(3)));
  return value.toExponential(1).replace("+", "");
}

function share(value) {
  if (value == null) return "–";
  return value > 0 && value < 0.001 ? "<0.1%" : `${Number((100 * value).toFixed(1))}%`;
}

function unpackErrors(packed) {
  if (!packed) return null;
  const [scaled, allowed, absolute, l2, wrong, within] = packed.map((v) => (v === null ? v : Number(v)));
  return { scaled, allowed, absolute, l2, wrong, within };
}

function unpackDispatches({ dispatches, texts }) {
  return dispatches.map(([id, call, name, location, status, explanation, type, total, own, gain]) => ({
    id,
    call,
    name: texts[name],
    location: texts[location],
    status: texts[status],
    explanation: texts[explanation],
    type: texts[type],
    total: unpackErrors(total),
    own: unpackErrors(own),
    gain: gain === null ? null : Number(gain),
  }));
}

const tip = document.getElementById("tip");

function showTip(event, title, ...lines) {
  tip.replaceChildren(html("b", {}, title), ...lines.filter(Boolean).map((line) => html("div", {}, line)));
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + 16 + size < room ? at + 16 : at - 16 - size);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth - 16)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

function hideTip() {
  tip.hidden = true;
}

// Calls `draw` once `node` is first laid out, and whenever its width changes.
function onWidth(node, draw) {
  let width = 0;
  new ResizeObserver(() => {
    if (node.clientWidth && node.clientWidth !== width) draw((width = node.clientWidth));
  }).observe(node);
}
