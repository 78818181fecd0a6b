"""The shapes of requests and answers. They document the routes, and validate nothing."""

from typing import Any

from pydantic import BaseModel, Field

from streamsgd.web.predicting import MAX_BODY_BYTES, MAX_ROWS


class Answer(BaseModel):
    predictions: list[float] | list[dict[str, float]] = Field(
        description="One for each message. Logistic: a probability, or one for each class."
    )
    model_version: str = Field(description="Of the model that made these predictions.")
    intervals: list[tuple[float, float]] = Field([], description="95%, where they are known.")
    labels: list[str] = Field([], description="The likeliest class, for a logistic model.")
    scores: list[float] = Field([], description="With explain: each prediction before the link.")
    contributions: list[dict[str, float]] = Field([], description="With explain: a score's parts.")
    model_age_s: float = Field(description="Seconds since the model was last written.")
    kafka_reachable: bool | None = Field(description="Null for a model from a file.")


class Refusal(BaseModel):
    detail: str = Field(description="The cause, and what to do.")
    row: int | None = Field(None, description="The message at fault, counted from 0.")
    field: str | None = Field(None, description="The field at fault.")


def refusals(reasons: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal, "description": why} for status, why in reasons.items()}


NO_MODEL = {503: "There is no model yet."}
_MESSAGE = {"type": "object", "additionalProperties": True, "examples": [{"height": 65.8}]}
_MESSAGES = {"type": "array", "items": _MESSAGE, "maxItems": MAX_ROWS}

PREDICT: dict[str, Any] = {
    "summary": "Predict",
    "description": "Takes one message, as the topic has them, or a list of them.",
    "response_model": Answer,
    "responses": refusals(
        {
            400: "The body is not JSON.",
            413: f"More than {MAX_BODY_BYTES:,} bytes or {MAX_ROWS:,} messages.",
            422: "A field is missing, misspelt or of the wrong kind.",
        }
        | NO_MODEL
    ),
    "openapi_extra": {
        "parameters": [
            {
                "name": "impute",
                "in": "query",
                "description": "Fill in missing features with their means, instead of refusing.",
                "schema": {"type": "boolean", "default": False},
            },
            {
                "name": "intervals",
                "in": "query",
                "description": "False leaves the intervals out, which is quicker.",
                "schema": {"type": "boolean", "default": True},
            },
            {
                "name": "explain",
                "in": "query",
                "description": "Add what each column and cross contributes to each score.",
                "schema": {"type": "boolean", "default": False},
            },
        ],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": {"oneOf": [_MESSAGE, _MESSAGES]}}},
        },
    },
}


def require_token(document: dict[str, Any], but_for: set[str]) -> None:
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path in document["paths"].keys() - but_for:
        for operation in document["paths"][path].values():
            operation["security"] = [{"token": []}]
