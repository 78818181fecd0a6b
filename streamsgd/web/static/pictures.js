// The model's curves with their bands, and its crosses as heat maps. The strongest come first.

import { extent, roundTicks } from "./chart.js";
import { byId, element, fill, shape } from "./dom.js";
import { compact, count, number } from "./format.js";

const AT_FIRST = 8;
const [WIDTH, HEIGHT, TOP, BELOW] = [300, 200, 6, 34];
const [LETTER, LONGEST_TICK] = [5.6, 14];

let drawn = null;

export function drawPictures(model, showAll) {
  const { pictures, model_version: version } = model;
  byId("pictures-card").hidden = !pictures.length;
  if (drawn === `${version} ${showAll}`) return;
  drawn = `${version} ${showAll}`;
  const unit = { logistic: "the log-odds", poisson: "the logarithm of the rate" }[model.loss];
  const shown = showAll ? pictures : pictures.slice(0, AT_FIRST);
  fill("pictures-about", `what each adds to ${unit ?? model.target}, largest effect first`);
  fill("pictures", ...shown.flatMap((picture) => (picture.slices ? heatMaps : curve)(picture)));
  fill("more-pictures", showAll ? "Show fewer" : `Show all ${count(pictures.length)} pictures`);
  byId("more-pictures").hidden = pictures.length <= AT_FIRST;
}

const text = (words, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, words);
const cut = (words, most) => (words.length > most ? `${words.slice(0, most - 1)}…` : words);

function figure(kind, name, remark, shapes) {
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name };
  const caption = element("figcaption", "", element("bdi", "", name), element("small", "", remark));
  caption.title = caption.textContent;
  return element("figure", kind, caption, shape("svg", box, ...shapes));
}

function scale([low, high], from, to) {
  return (value) => from + ((value - low) / (high - low || 1)) * (to - from);
}

function ticksOf([low, high]) {
  const ticks = high > low ? roundTicks(low, high, 5) : [low];
  const short = ticks.map((tick) => (Math.abs(tick) >= 1e4 ? compact(tick) : number(tick)));
  const areApart = new Set(short).size === ticks.length;
  return ticks.map((tick, i) => [tick, areApart ? short[i] : tick.toPrecision(7)]);
}

function curve({ name, x: xs, y: ys, reach }) {
  const edge = (sign) => ys.map((value, i) => value + sign * (reach?.[i] ?? 0));
  const [left, right, floor] = [44, WIDTH - 14, HEIGHT - BELOW];
  const [across, up] = [extent(xs), extent([0, ...edge(-1), ...edge(1)])];
  const [x, y] = [scale(across, left, right), scale(up, floor, TOP)];
  const points = (values) => values.map((value, i) => `${x(xs[i])},${y(value)}`);
  const band = [...points(edge(1)), ...points(edge(-1)).reverse()];
  return figure("", name, reach ? "with its 95% band" : "", [
    ...ticksOf(up).flatMap(([tick, words]) => [
      shape("line", { class: tick ? "grid" : "zero", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      text(words, left - 6, y(tick) + 4, "end"),
    ]),
    ...ticksOf(across).map(([tick, words]) => text(words, x(tick), floor + 15, "middle")),
    text(cut(name, 40), (left + right) / 2, HEIGHT - 4, "middle"),
    shape("polygon", { class: "band", points: band.join(" ") }),
    shape("polyline", { class: "curve", points: points(ys).join(" ") }),
  ]);
}

function heatMaps({ name, across, up, slices }) {
  const values = Object.values(slices).flat(2);
  const largest = Math.max(0, ...values.map(Math.abs));
  const letters = (side) => Math.min(Math.max(...side.ticks.map((t) => t.length)), LONGEST_TICK);
  const [left, floor] = [22 + LETTER * letters(up), HEIGHT - BELOW];
  const [width, height] = [(WIDTH - 14 - left) / across.ticks.length, (floor - TOP) / up.ticks.length];
  const [x, y] = [(j) => left + j * width, (i) => floor - (i + 1) * height];
  const spaced = (side, room, draw) =>
    side.ticks.flatMap((tick, k) => (k % Math.ceil(room) ? [] : draw(cut(tick, LONGEST_TICK), k)));

  function cell(value, i, j) {
    if (value === null) return [];
    const place = { x: x(j), y: y(i), width, height, class: value < 0 ? "negative" : "" };
    const where = `${across.column} ${across.ticks[j]}, ${up.column} ${up.ticks[i]}`;
    const shade = { "fill-opacity": 0.04 + (0.96 * Math.abs(value)) / (largest || 1) };
    return shape("rect", { ...place, ...shade }, shape("title", {}, `${number(value, 3)} at ${where}`));
  }

  return Object.entries(slices).map(([title, rows]) => {
    const upright = text(cut(up.column, 28), -(floor + TOP) / 2, 10, "middle");
    upright.setAttribute("transform", "rotate(-90)");
    return figure("heat", name, `${title && `${title}, `}up to ±${number(largest, 2)}`, [
      ...rows.flatMap((row, i) => row.flatMap((value, j) => cell(value, i, j))),
      ...spaced(up, 11 / height, (tick, i) => text(tick, left - 5, y(i) + height / 2 + 4, "end")),
      ...spaced(across, (LETTER * letters(across) + 10) / width, (tick, j) =>
        text(tick, x(j) + width / 2, floor + 15, "middle"),
      ),
      text(cut(across.column, 40), (left + WIDTH - 14) / 2, HEIGHT - 4, "middle"),
      upright,
    ]);
  });
}
