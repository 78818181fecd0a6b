// The coefficients, those that matter most first. Bars are scaled so that units don't matter.

import { byId, element, empty, fill, placed } from "./dom.js";
import { count, number, plural } from "./format.js";

const AT_FIRST = 14;
const ERRORS_FOR_95_PERCENT = 1.96;

export function drawTerms(model, showAll) {
  const terms = model.coefficients
    .map((term) => ({
      ...term,
      effect: term.value * term.scale,
      reach: term.error * term.scale * ERRORS_FOR_95_PERCENT,
    }))
    .sort((a, b) => b.effect ** 2 * b.share - a.effect ** 2 * a.share); // a rare id matters little
  const wanted = byId("search").value.toLowerCase();
  const found = terms.filter((term) => term.name.toLowerCase().includes(wanted));
  const shown = showAll ? found : found.slice(0, AT_FIRST);
  const hasErrors = terms.some((term) => term.error !== null);

  fill("terms-about", `${plural(terms.length, "term")}, by effect and how many rows have them`);
  const intercept = model.labels?.length > 2 ? "" : interceptRow(model.intercept);
  fill("terms", ...rows(shown), wanted ? nothingFound(found) : intercept);
  fill(
    "terms-key",
    "Numbers are in the data's units. A bar is the effect of one standard deviation, or of a category",
    hasErrors ? "; its whisker is the 95% interval, and grey may be no effect." : ".",
  );
  fill("more", showAll ? "Show fewer" : `Show all ${count(found.length)}`);
  byId("terms").classList.toggle("without-errors", !hasErrors);
  byId("more").hidden = found.length <= AT_FIRST;
  byId("search").hidden = terms.length <= AT_FIRST && !wanted;
}

function rows(terms) {
  // One wild interval must not flatten every bar, so whiskers widen the scale only so far.
  const largest = Math.max(0, ...terms.map((term) => Math.abs(term.effect)));
  const ends = terms.flatMap(({ effect, reach }) => [effect - reach, effect + reach]);
  const low = Math.max(Math.min(0, ...ends), -1.5 * largest);
  const high = Math.min(Math.max(0, ...ends), 1.5 * largest);
  const at = (value) => Math.min(Math.max((value - low) / (high - low || 1), 0), 1);

  return terms.map(({ name, value, error, effect, reach }) => {
    const kind = reach > Math.abs(effect) ? "unsure" : effect < 0 ? "negative" : "";
    const picture = element(
      "div",
      "effect",
      placed(element("i", "zero"), at(0)),
      placed(element("i", `bar ${kind}`), at(Math.min(effect, 0)), at(Math.max(effect, 0))),
      error === null ? "" : placed(element("i", "whisker"), at(effect - reach), at(effect + reach)),
    );
    return row("", name, picture, value, error);
  });
}

const interceptRow = (value) => row("intercept", "intercept", element("div", ""), value, null);
const nothingFound = (found) => (found.length ? "" : empty("No feature has such a name."));

function row(kind, name, picture, value, error) {
  const label = Object.assign(element("span", "", name), { title: name });
  const spread = element("span", "muted", error === null ? "" : `± ${number(error, 2)}`);
  spread.title = "standard error";
  return element("div", `term ${kind}`, label, picture, element("span", "", number(value)), spread);
}
