"""Rules between options, which the parser of single options does not know."""

from typing import Any

from typer.core import TyperCommand

from streamsgd.errors import UsageError

_LISTS = ("features", "ignore", "categorical", "numeric", "alphas", "keep")
_RIVALS = (("model", "topic"), ("epochs", "until_converged"), ("alpha", "alphas"))
_STRENGTHS = {"DEFAULT_MAP": 1, "ENVIRONMENT": 2, "COMMANDLINE": 3}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeated_lists(args)
        rest = super().parse_args(ctx, args)
        _settle_rivals(ctx)
        return rest


def _refuse_repeated_lists(args: list[str]) -> None:
    """The parser would keep the last one, and so learn from a column that was to be left out."""
    given = [word.partition("=")[0] for word in args]
    for name in _LISTS:
        if given.count(f"--{name}") > 1:
            raise UsageError(f"Give --{name} once, with commas between its values.")


def _settle_rivals(context: Any) -> None:
    """Of two options that exclude each other, one from a weaker source gives way."""

    def strength(name: str) -> int:
        return _STRENGTHS.get(context.get_parameter_source(name).name, 0)

    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    for rivals in _RIVALS:
        if all(name in context.params for name in rivals):
            weaker, stronger = sorted(rivals, key=strength)
            if strength(weaker) < strength(stronger) and context.params[stronger]:
                context.params[weaker] = defaults[weaker]
