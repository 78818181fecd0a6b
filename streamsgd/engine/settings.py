"""Everything that the user decides about a model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from streamsgd.errors import StreamsgdError, UsageError, quoted
from streamsgd.features.columns import Columns
from streamsgd.features.plan import Plan
from streamsgd.join.options import JoinOptions
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.layout import Layout
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import TRAITS, Loss, LossName
from streamsgd.learning.multinomial.optimizer import Multinomial
from streamsgd.learning.scaler import Scaler
from streamsgd.learning.second_order import SecondOrder
from streamsgd.learning.sgd import RateSchedule, Sgd
from streamsgd.learning.solver import Penalty
from streamsgd.learning.terms import Terms
from streamsgd.terms.text import AUTO, columns_in, parsed

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

DEFAULT_ALPHA = 0.001
_DEFAULT_RIDGE = 0.01  # keeps a category that separates the classes finite
# A row costs the second-order optimizer the square of the terms, which only a short file can bear.
_TERMS, _TERMS_OF_A_SHORT_FILE, _SHORT_FILE_ROWS, _MOST_TERMS = 256, 1024, 100_000, 4096
_FREE_TO_CHANGE = {"epsilon", "updates"}


def validated[Options: BaseModel](kind: type[Options], values: Mapping[str, Any]) -> Options:
    """The options as a model, or one line on the first that is wrong."""
    try:
        return kind.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        option = f"--{str(error['loc'][0]).replace('_', '-')}: " if error["loc"] else ""
        told = error["msg"].removeprefix("Value error, ")
        raise UsageError(option + told + "." * (told[-1] not in ".?")) from None


class Settings(Columns, JoinOptions):
    loss: LossName | None = None
    quantile: Annotated[float, Field(gt=0, lt=1)] | None = None
    optimizer: Literal["second-order", "sgd", "adaptive"] | None = None
    alpha: Positive | None = None
    schedule: RateSchedule = "constant"
    average: bool = False
    l1: NonNegative = 0.0
    l2: NonNegative | None = None
    standardize: bool = True
    forgetting: Literal["auto", "never"] = "auto"
    epsilon: Positive | None = None
    epoch_size: Annotated[int, Field(ge=1)] = 10_000
    window: Annotated[int, Field(ge=1, le=100_000)] = 1000
    max_terms: Annotated[int, Field(ge=2, le=_MOST_TERMS)] | None = None
    max_categories: Annotated[int, Field(ge=1)] = 10_000

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        """Fill in what one option implies for another, and refuse contradictions."""
        resolved = self.__dict__
        if self.alpha or self.average or self.schedule != "constant":
            if self.optimizer not in (None, "sgd"):
                raise ValueError("--alpha, --schedule and --average belong to --optimizer sgd")
            resolved["optimizer"] = "sgd"
        resolved["terms"] = (self.terms or "").strip() or None
        if self.terms:
            parsed(self.terms)
        if self.terms and (self.optimizer == "sgd" or self.l1):
            raise ValueError("--terms chooses its own penalties, and takes neither sgd nor --l1")
        if self.optimizer == "sgd":
            resolved["alpha"] = self.alpha or DEFAULT_ALPHA
        resolved["optimizer"] = self.optimizer or "second-order"
        if self.quantile and self.loss not in (None, "quantile"):
            raise ValueError("--quantile belongs to --loss quantile")
        if self.quantile or self.loss == "quantile":
            resolved.update(loss="quantile", quantile=self.quantile or 0.5)
        if self.target in (*self.features, self.weight):
            raise ValueError(f"the target {quoted(self.target)} can't be a feature or the weight")
        if self.key == self.target:
            raise ValueError(f"the target {quoted(self.target)} can't be the --key")
        if both := set(self.categorical) & set(self.numeric):
            raise ValueError(f"{quoted(min(both))} can't be both --categorical and --numeric")
        return self

    @property
    def named_in_terms(self) -> list[str] | None:
        return columns_in(self.terms) if self.terms and self.terms != AUTO else None

    @property
    def wants_classes(self) -> bool:
        return self.loss == "logistic"

    @property
    def for_two_classes(self) -> str | None:
        return "--optimizer sgd" if self.alpha else "--l1" if self.l1 else None

    def penalty(self, loss: LossName) -> Penalty:
        if self.l2 is not None:
            return Penalty(l1=self.l1, l2=self.l2)
        needs_ridge = TRAITS[loss].is_unitless and not self.alpha
        return Penalty(l1=self.l1, l2=_DEFAULT_RIDGE * needs_ridge, is_relative=not self.l1)

    def new_learner(self, plan: Plan, dataset_rows: int | None) -> Learner:
        terms = plan.terms or Terms(bags=plan.bags, cycles=[*plan.cycles]) if self.terms else None
        layout = Layout.of(terms)
        optimizer: SecondOrder | Sgd | Adaptive | Multinomial = SecondOrder.empty()
        if plan.has_many_classes:
            optimizer = Multinomial.empty(layout)
        elif self.alpha:
            optimizer = Sgd.empty(self.alpha, self.schedule, self.average)
        elif self.optimizer == "adaptive" or (terms and terms != Terms()):
            optimizer = Adaptive.empty(layout.size)
        is_short = dataset_rows is not None and dataset_rows <= _SHORT_FILE_ROWS
        return Learner(
            loss=Loss.named(plan.loss, self.quantile or 0.5, plan.has_many_classes),
            penalty=self.penalty(plan.loss),
            optimizer=optimizer,
            scaler=Scaler.empty(self.standardize, layout),
            layout=layout,
            max_terms=self.max_terms or (_TERMS_OF_A_SHORT_FILE if is_short else _TERMS),
            max_categories=self.max_categories,
            absent_is_zero=self.sparse,
        )

    def check_continues(self, stored: Settings, plan: Plan | None) -> None:
        """Refuse to go on with a model that was begun under other settings."""
        for name in Settings.model_fields:
            new, old = getattr(self, name), getattr(stored, name)
            if name == "loss":  # naming the loss that was chosen, or not yet chosen, is no change
                old = plan.loss if plan else old or new
                is_chosen = stored.loss is None or old in ("squared", "logistic")
                new = new or (old if is_chosen else None)
            if isinstance(new, tuple):
                new, old = ",".join(sorted(new)), ",".join(sorted(old))
            is_free = name in _FREE_TO_CHANGE or (name == "terms" and plan is None)
            if new != old and not is_free:
                was, now = (quoted(v, 200) if v not in (None, "") else "unset" for v in (old, new))
                raise StreamsgdError(
                    f"This model was begun with --{name.replace('_', '-')} {was}, and now it is "
                    f"{now}. Use the same settings, or begin another model with --name."
                )
