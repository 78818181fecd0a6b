// Numbers as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => Math.round(value).toLocaleString("en");
export const compact = (value) => (Math.abs(value) < 1e15 ? COMPACT.format(value) : number(value));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function number(value, digits = 4) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  const text =
    size && (size < 1e-4 || size >= 1e7)
      ? value.toExponential(Math.min(digits - 1, 2)).replace(/\.?0*e\+?/, "e")
      : value.toLocaleString("en", { maximumSignificantDigits: digits });
  return text.replace(/^-/, "−");
}

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const unitOf = (seconds) => UNITS.find(([, length]) => seconds >= 2 * length);

export function duration(seconds) {
  const [unit, length] = unitOf(seconds) ?? UNITS.at(-1);
  return Number.isFinite(seconds) ? `${number(seconds / length, 3)} ${unit}` : "–";
}

export function ago(seconds) {
  const [unit, length] = unitOf(seconds) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}
