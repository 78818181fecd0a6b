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

export function ago(seconds) {
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
  ];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}
