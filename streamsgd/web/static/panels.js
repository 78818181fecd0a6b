// Each panel of the dashboard but the coefficients, drawn from the server's state.

import { lineChart } from "./chart.js";
import { byId, element, empty, fill, placed } from "./dom.js";
import { ago, compact, count, duration, number, plural } from "./format.js";

const VERDICTS = {
  learning: ["Learning", "busy"],
  converged: ["Converged", "good"],
  noise_floor: ["At the noise floor", "warn"],
  stalled: ["Stalled", "warn"],
  diverged: ["Diverged", "bad"],
  null: ["Saved model", "busy"],
};
const SCORES = {
  pinball_loss: "Pinball loss",
  coverage: "Coverage",
  deviance: "Deviance",
  rmse: "RMSE",
  mae: "MAE",
  log_loss: "Log loss",
  accuracy: "Accuracy",
  auc: "AUC",
  average_precision: "Average precision",
  calibration: "Calibration",
};
const SHARES = ["coverage", "accuracy", "auc", "average_precision"];
const HARMLESS_LAG_S = 10;
const RATE_SECONDS = 5;
const NOT_IN_A_FILE = "A model file keeps no history.";

const percent = (share) => (Number.isFinite(share) ? `${number(100 * share, 3)}%` : "–");
export const isFile = (state) => state.kafka_reachable === null;

// A live stream is judged by its recent rows.
const isRecent = (model) => model.live && Object.keys(model.recent_scores).length > 0;
const scoresOf = (model) =>
  isRecent(model)
    ? [model.recent_scores, model.recent_baseline_scores]
    : [model.scores, model.baseline_scores];

// An option such as --alpha is set as code, and is never broken across lines.
const withOptions = (text) =>
  text.split(/(--[a-z][a-z-]*)/).map((part, i) => (i % 2 ? element("code", "option", part) : part));

const figure = (name, value, remark) =>
  element(
    "div",
    "",
    element("dt", "", name),
    element("dd", "figure", value),
    element("dd", "muted", remark),
  );

function judge(title, tone, advice) {
  byId("summary").className = `card early ${tone}`;
  fill("verdict", title);
  fill("advice", ...withOptions(advice));
}

function labels({ join, waiting }) {
  byId("labels").hidden = !join;
  byId("silence").hidden = !join?.is_silent;
  if (!join) return;
  if (waiting) judge("Waiting for labels", "busy", waiting);
  const { median, p90, p99 } = join.delays_s;
  const advice = [...join.advice];
  fill("silence-about", join.is_silent ? advice.shift() : "");
  fill("labels-about", `from ${join.topic}, with a wait of ${duration(join.wait_s)}`);
  fill(
    "labels-figures",
    figure("Rows waiting", count(join.rows_waiting), "for a label, or behind such a row"),
    figure("Rows matched", percent(join.share_matched), `${count(join.rows_unlabelled)} got none`),
    figure("Median delay", duration(median), "from a row to its label"),
    figure("99% within", duration(p99), `90% within ${duration(p90)}`),
    figure("Labels unmatched", count(join.labels_unmatched), `${count(join.labels_rejected)} rejected`),
  );
  fill("labels-advice", ...advice.map((text) => element("p", "", ...withOptions(text))));
}

function summary({ model }) {
  const [title, tone] = VERDICTS[model.verdict];
  const classes = model.labels?.length ?? 0;
  const which = classes > 2 ? `, one of ${classes} classes` : classes ? ` = ${model.labels[1]}` : "";
  const predicted = model.target + which;
  const [scores, baseline] = scoresOf(model);

  judge(title, tone, model.advice);
  fill(
    "facts",
    "Predicts ",
    element("strong", "", element("bdi", "", predicted)),
    ` · ${model.loss} loss · ${model.optimizer} · `,
    Object.assign(element("span", "version", model.model_version), { title: "model version" }),
    ` · written ${ago(model.age_s)}`,
  );
  const rows = model.rows_learned;
  fill(
    "figures",
    model.loss === "logistic"
      ? figure("Accuracy", percent(scores.accuracy), `baseline ${percent(baseline.accuracy)}`)
      : figure("R²", number(scores.r2, 3), "1 is a perfect fit"),
    figure("Rolling cost", number(model.rolling_cost), "of the latest rows"),
    figure("Rows learned", rows < 1e7 ? count(rows) : compact(rows), plural(model.epochs, "epoch")),
    figure("Rejected", count(model.rows_rejected), `${count(model.rows_skipped)} skipped`),
  );
}

function cost(state) {
  const lines = state.costs.map(({ points }) => points);
  const each = lines.length > 1 ? `, in each of ${lines.length} partitions` : "";
  const begins = state.model.provisional ? "once the model is not provisional" : "after 100 rows";
  fill("cost-about", `mean loss by rows learned${each}`);
  lineChart("cost", lines, {
    whenEmpty: isFile(state) ? NOT_IN_A_FILE : `The curve begins ${begins}.`,
    xRange: [0, Math.max(...lines.map((points) => points.at(-1)[0]))],
    xText: compact,
    reading: (rows, value) => `${number(value)} at ${count(rows)} rows`,
    logarithmic: true,
    area: true,
  });
}

function drift(state) {
  const { epsilon } = state.model;
  const goal = epsilon ? "epsilon" : "each term's standard error";
  fill("drift-about", `largest move in each epoch, against ${goal}`);
  lineChart("drift", [state.drifts], {
    whenEmpty: isFile(state) ? NOT_IN_A_FILE : "No epoch has ended yet.",
    xText: compact,
    reading: (epoch, value) => `${number(value, 3)} in epoch ${count(epoch)}`,
    limit: epsilon ? { value: epsilon, label: `epsilon ${number(epsilon, 3)}` } : undefined,
    logarithmic: true,
    dots: true,
  });
}

function meter(kind, name, share, text) {
  const bar = element("div", "", placed(element("div", "fill"), 0, share || 0));
  return element("div", `meter ${kind}`, element("span", "", name), bar, element("span", "", text));
}

function scores({ model }) {
  const [shown, baseline] = scoresOf(model);
  const pairs = Object.entries(SCORES).filter(([key]) => key in shown);
  const meters = pairs.flatMap(([key, name]) => {
    const [ours, naive] = [shown[key], baseline[key]];
    const [most, text] = SHARES.includes(key) ? [1, percent] : [Math.max(ours, naive), number];
    return [
      meter("", name, ours / most, text(ours)),
      meter("baseline", "baseline", naive / most, text(naive)),
    ];
  });
  if (isRecent(model)) {
    const [[key, name]] = pairs;
    const [ours, naive] = [model.scores[key], model.baseline_scores[key]].map((s) => number(s));
    meters.push(element("p", "muted footnote", `${name} over all rows: ${ours}, baseline ${naive}`));
  }
  fill("scores-about", `${isRecent(model) ? "of recent rows, " : ""}before learning them`);
  fill("scores", ...(meters.length ? meters : [empty("No row has been scored yet.")]));
}

// Rows come a checkpoint at a time, so one second says little.
function rateNow(rates) {
  const latest = rates.slice(-RATE_SECONDS);
  return latest.reduce((sum, [, rate]) => sum + rate / latest.length, 0);
}

function throughput({ rates }) {
  const peak = Math.max(0, ...rates.map(([, rate]) => rate));
  const atMost = peak ? `, at most ${compact(peak)}` : "";
  fill("rates-about", `${count(rateNow(rates))} rows a second now${atMost}`);
  lineChart("rates", [rates], {
    whenEmpty: "Measuring…",
    xText: (seconds) => (seconds ? `${count(-seconds)} s ago` : "now"),
    xRange: [Math.min(rates[0]?.[0], -10), 0],
    reading: (_, rate) => `${count(rate)} rows a second`,
    area: true,
  });
}

// A lag that a few seconds of learning will clear is no cause for alarm, and is drawn so.
function lag({ lag, rates, join }) {
  const harmless = HARMLESS_LAG_S * rateNow(rates);
  const behind = lag.map(([, offsets]) => offsets);
  const [total, most] = [behind.reduce((a, b) => a + b, 0), Math.max(harmless, ...behind)];
  const meters = lag
    .toSorted((a, b) => b[1] - a[1])
    .map(([partition, offsets]) => {
      const kind = offsets > harmless ? "behind" : offsets ? "" : "idle";
      const text = offsets ? count(offsets) : "caught up";
      return meter(kind, `partition ${partition}`, offsets / most, text);
    });
  const about = total ? `${plural(total, "offset")} still to learn` : "by partition";
  fill("lag-about", join ? `${about}, without the rows that wait for labels` : about);
  fill("lag", ...(meters.length ? meters : [empty("The input topic's offsets are not known.")]));
}

function rejections({ rejections, model, join }) {
  const place = (topic) => (topic ? `label in ${topic} · ` : "");
  const rows = rejections.map(({ topic, partition, offset, reason, message }) =>
    element(
      "div",
      "rejection",
      element("span", "", reason),
      element("span", "muted", `${place(topic)}partition ${partition} · offset ${count(offset)}`),
      Object.assign(element("code", "", message), { title: message }),
    ),
  );
  const total = (model?.rows_rejected ?? 0) + (join?.labels_rejected ?? 0);
  const areSome = rows.length && total > rows.length;
  const whenEmpty = total ? "None of them is at hand to show." : "None so far.";
  fill("rejections-about", areSome ? `the latest ${rows.length} of ${count(total)}` : "");
  fill("rejections", ...(rows.length ? rows : [empty(whenEmpty)]));
}

function notes({ model, join }) {
  const changes = model.latest_changes.map(({ partition, offset, time }) => {
    const when = time ? `, ${new Date(time).toLocaleString()}` : "";
    return `A change at offset ${count(offset)} of partition ${partition}${when}.`;
  });
  const own = model.notes.filter((note) => !join?.advice.includes(note));
  const items = [...own, ...changes].map((note) => element("li", "", ...withOptions(note)));
  fill("notes", items.length ? element("ul", "", ...items) : empty("Nothing to remark on."));
}

export const EARLY_PANELS = [labels, rejections]; // these need no model
export const PANELS = [summary, cost, drift, scores, throughput, lag, notes];
