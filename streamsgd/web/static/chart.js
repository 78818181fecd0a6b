// A line chart in SVG, drawn at its box's size so that text is never stretched.

import { byId, empty, shape } from "./dom.js";
import { compact, number } from "./format.js";

const MARGIN = { left: 48, right: 12, top: 8, bottom: 20 };
const MOST_DOTS = 45;

export function extent(values) {
  return [Math.min(...values), Math.max(...values)];
}

export function roundTicks(low, high, most, leastStep = 0) {
  const rough = Math.max((high - low) / most, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, i) => (first + i) * step + 0);
}

const tenTo = (power) => 10 ** power;

function finerTicks(bottom, top) {
  const powers = roundTicks(Math.floor(bottom), top, Infinity, 1).map(tenTo);
  const ticks = powers.flatMap((power) => [power, 3 * power]);
  return ticks.filter((tick) => tick >= tenTo(bottom) && tick <= tenTo(top));
}

function verticalScale(values, { logarithmic, most }) {
  const [low, high] = extent(values.filter((value) => value > 0));
  if (!logarithmic || !(high / low > 20)) {
    const top = 1.08 * (high > 0 ? high : 1);
    return { share: (value) => value / top, ticks: roundTicks(0, top, most) };
  }
  const margin = 0.1 * (Math.log10(high) - Math.log10(low));
  const [bottom, top] = [Math.log10(low) - margin, Math.log10(high) + margin / 2];
  return {
    // A logarithm has no zero, so zero lies on the floor.
    share: (value) => Math.max((Math.log10(value) - bottom) / (top - bottom), 0) || 0,
    ticks:
      top - bottom < 2.5 ? finerTicks(bottom, top) : roundTicks(bottom, top, most, 1).map(tenTo),
  };
}

const tickText = (value) => (value >= 1000 ? compact(value) : number(value, 3));

// `series` are lists of [x, y]. Under a `limit` of { value, label } lies the zone to reach.
export function lineChart(id, series, options) {
  const { whenEmpty, xText, reading, logarithmic, limit, dots, area } = options;
  const box = byId(id);
  series = series.map((line) => line.filter(([, y]) => Number.isFinite(y)));
  const points = series.flat();
  if (!points.length) return box.replaceChildren(empty(whenEmpty));

  const { clientWidth: width, clientHeight: height } = box;
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  let [first, last] = options.xRange ?? extent(points.map(([x]) => x));
  if (first === last) [first, last] = [first - 1, last + 1];
  const values = [...points.map(([, y]) => y), ...(limit ? [limit.value] : [])];
  const scale = verticalScale(values, { logarithmic, most: Math.max(height / 38, 3) });
  const x = (value) => left + ((value - first) / (last - first)) * (right - left);
  const y = (value) => floor - scale.share(value) * (floor - MARGIN.top);
  const across = (kind, at) => shape("line", { class: kind, x1: left, x2: right, y1: at, y2: at });
  const label = (text, x, y, anchor, kind = "") =>
    shape("text", { x, y, "text-anchor": anchor, class: kind }, text);
  const dot = ([u, v]) =>
    shape("circle", { class: v <= limit?.value ? "dot within" : "dot", cx: x(u), cy: y(v), r: 4 });

  const latest = reading(...points.at(-1));
  const svg = shape("svg", { width, height, role: "img", "aria-label": `Latest: ${latest}` });
  for (const tick of scale.ticks) {
    svg.append(across("grid", y(tick)), label(tickText(tick), left - 8, y(tick) + 4, "end"));
  }
  for (const tick of roundTicks(first, last, Math.max(width / 80, 2), 1)) {
    svg.append(label(xText(tick), x(tick), height - 3, "middle"));
  }
  if (limit) {
    const at = y(limit.value);
    svg.append(
      shape("rect", {
        class: "limit",
        x: left,
        y: at,
        width: Math.max(right - left, 0),
        height: floor - at,
      }),
      across("limit", at),
      label(limit.label, left + 8, at + (floor - at > 20 ? 15 : -6), "start", "limit"),
    );
  }
  for (const line of series.filter((line) => line.length)) {
    const path = line.map(([u, v]) => `${x(u).toFixed(1)},${y(v).toFixed(1)}`).join(" ");
    if (area && series.length === 1) {
      const closed = `${x(line[0][0])},${floor} ${path} ${x(line.at(-1)[0])},${floor}`;
      svg.append(shape("polygon", { class: "area", points: closed }));
    }
    svg.append(shape("polyline", { class: "curve", points: path }));
    if (line.length <= (dots ? MOST_DOTS : 1)) svg.append(...line.map(dot));
  }

  const pointer = svg.appendChild(shape("g", {}));
  const point = (at) => {
    box.pointedAt = at; // kept, so that the reading outlasts the next drawing
    if (at === undefined) return pointer.replaceChildren();
    const away = ([u]) => Math.abs(x(u) - at);
    const nearest = points.reduce((a, b) => (away(b) < away(a) ? b : a));
    pointer.replaceChildren(dot(nearest), label(reading(...nearest), right, 12, "end", "reading"));
  };
  box.onpointermove = (event) => point(event.clientX - box.getBoundingClientRect().left);
  box.onpointerleave = () => point(undefined);
  point(box.pointedAt);
  box.replaceChildren(svg);
}
