"""Models and their progress, as people read them."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from streamsgd.cli.options import OutputOptions
from streamsgd.engine.checkpoint import EpochSummary
from streamsgd.engine.progress import Curves
from streamsgd.errors import printable
from streamsgd.join.options import spelled_duration
from streamsgd.model.joins import JoinReport
from streamsgd.model.published import Published
from streamsgd.model.report import Fit, Report, report_of
from streamsgd.terms.text import LINEAR, parsed

log = logging.getLogger("streamsgd")

_SHOWN_EFFECTS, _SHOWN_COEFFICIENTS, _SHOWN_CATEGORIES, _SHOWN_CLASSES = 15, 40, 12, 8


def announce(epoch: EpochSummary, epsilon: float | None) -> None:
    against = f"  epsilon {epsilon:.3g}" if epsilon else ""
    log.info(
        "epoch %3d  cost %-12.6g drift %-10.3g%s", epoch.epoch, epoch.cost, epoch.drift, against
    )


def deliver(model: Published, curves: Curves | None, output: OutputOptions) -> None:
    if output.output:
        from streamsgd.model.export import export_of, require_rows

        export_of(require_rows(model)).save(output.output)
    if output.plot and curves:
        from streamsgd.cli.plot import draw

        draw(curves, model, output.plot)
    report = report_of(model)
    if output.json:
        for note in report.notes:
            log.info("%s", note)
        print_json(report.model_dump(mode="json"))
    else:
        print_lines(_describe(report))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_lines(lines: Iterable[str]) -> None:
    text = "\n".join(map(printable, lines))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others, strict=True)]).rstrip()
        for row in cells
    ]


def compared(scores: Mapping[str, float], baseline: Mapping[str, float]) -> str:
    return ", ".join(f"{n} {score:.4g} (baseline {baseline[n]:.4g})" for n, score in scores.items())


def joined(join: JoinReport) -> str:
    facts = [f"{join.rows_waiting:,} rows waiting"]
    if join.share_matched is not None:
        facts.append(f"{join.share_matched:.1%} matched")
    facts += [f"{name} delay {_duration(seconds)}" for name, seconds in join.delays_s.items()]
    lost = {"unmatched": join.labels_unmatched, "rejected": join.labels_rejected}
    return ", ".join(facts + [f"{count:,} labels {fate}" for fate, count in lost.items() if count])


def _duration(seconds: float) -> str:
    return f"{seconds:.2g}s" if seconds < 60 else spelled_duration(round(seconds) * 1000, 2)


def _fits(report: Report) -> Mapping[str, Fit | Report]:
    """By the heading of its column: the model's, or those of its first classes."""
    return dict(islice((report.classes or {}).items(), _SHOWN_CLASSES)) or {"coefficient": report}


def _effects(report: Report, predicted: str) -> Iterable[str]:
    def kind(name: str) -> str:
        if (column := report.columns.get(name)) and column.categories:
            return f"{column.categories:,} {'labels' if column.kind == 'bag' else 'categories'}"
        if name in next(iter(_fits(report).values())).coefficients:
            return "line"
        return "curve" if (name,) in terms else "crossed" if column else "cross"

    terms = {term.columns for term in parsed(report.terms or LINEAR)}
    rows = [
        [name, f"{float(f'{effect:.3g}'):,g}", kind(name)]
        for name, effect in report.effects.items()
    ]
    yield from _first(_SHOWN_EFFECTS, [predicted, "typical effect", ""], rows)


def _coefficients(report: Report, predicted: str) -> Iterable[str]:
    """In the order of their columns' effects. A wide column has had its one line."""
    errors, by_column = report.standard_errors, {name: list[str]() for name in report.effects}
    fits = _fits(report)
    for name in next(iter(fits.values())).coefficients:
        ends = [end for end, letter in enumerate(name + "=") if letter == "="]
        by_column[next(name[:end] for end in ends[::-1] if name[:end] in by_column)].append(name)
    shown = [n for names in by_column.values() if len(names) < _SHOWN_CATEGORIES for n in names]
    columns = [[fit.intercept, *map(fit.coefficients.get, shown)] for fit in fits.values()]
    rows = [
        [n, *(f"{value:.6g}" for value in values), f"{errors[n]:.3g}" if n in errors else ""]
        for n, *values in zip(["intercept", *shown], *columns, strict=True)
    ]
    others = len(report.classes or fits) - len(fits)
    header = [predicted, *fits, "std. error" if errors else f"and {others} more" * bool(others)]
    yield from _first(_SHOWN_COEFFICIENTS, header, rows)


def _first(most: int, header: list[str], rows: list[list[str]]) -> Iterable[str]:
    yield from table(header, rows[:most])
    if len(rows) > most:
        yield f"... and {len(rows) - most:,} more, which --json lists"
    yield ""


def _describe(report: Report) -> Iterable[str]:
    join = report.join
    is_empty = report.rows_waiting and not report.rows_learned
    notes = join.advice if join and is_empty else report.notes
    if join and join.is_silent:
        silence, *notes = notes
        yield from (f"THE LABELS HAVE STOPPED. {silence}", "")
    yield from [report.advice] if is_empty else _learned(report)
    if join:
        yield f"labels from {join.topic}: {joined(join)}"
    yield from notes
    for change in report.latest_changes:
        when = f", {change.time}" if change.time else ""
        yield f"A change at offset {change.offset} of partition {change.partition}{when}."


def _learned(report: Report) -> Iterable[str]:
    yield f"{report.verdict} after {report.epochs} epochs. {report.advice}"
    yield ""
    two = None if report.classes else report.labels
    predicted = report.target + (f" = {two[1]}" if two else "")
    if len(report.effects) > 1 or not report.coefficients:
        yield from _effects(report, predicted)
    yield from _coefficients(report, predicted)
    yield (
        f"{report.loss} loss, {report.optimizer} optimizer; {report.rows_learned:,} rows learned, "
        f"{report.rows_rejected:,} rejected, {report.rows_skipped:,} skipped"
    )
    if report.live and report.recent_scores:
        yield f"recent rows: {compared(report.recent_scores, report.recent_baseline_scores)}"
    if report.scores:
        yield "all rows: " * report.live + compared(report.scores, report.baseline_scores)
    if report.terms:
        yield f"terms: {report.terms}"
