"""The routes. Those written `def` may have to work out a report, and so run in a thread."""

from collections.abc import Awaitable

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from streamsgd import __version__
from streamsgd.model.report import Report
from streamsgd.web import openapi
from streamsgd.web.answers import RefusedError, answer, served_by
from streamsgd.web.dashboard import state_of
from streamsgd.web.feed import Feed
from streamsgd.web.guard import Access, Guard
from streamsgd.web.metrics import CONTENT_TYPE
from streamsgd.web.pages import pages
from streamsgd.web.predicting import Predicting
from streamsgd.web.serving_metrics import ServingMetrics


def app_of(feed: Feed, access: Access) -> ASGIApp:
    metrics, files = ServingMetrics(feed), list(pages())
    predicting, others = Predicting(feed, metrics), _api(feed, metrics)
    others.router.routes.extend(files)
    public = {"/healthz", "/readyz", "/openapi.json", *(file.path for file in files)}
    if access.token:
        openapi.require_token(others.openapi(), but_for=public)

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_prediction = scope["path"] == "/predict" and scope["method"] == "POST"
        return (predicting if is_prediction else others)(scope, receive, send)

    return Guard(route, access.host, access.token, public)


def _api(feed: Feed, metrics: ServingMetrics) -> FastAPI:
    app = FastAPI(title="streamsgd", version=__version__, docs=None)
    no_model = openapi.refusals(openapi.NO_MODEL)

    @app.post("/predict", **openapi.PREDICT)
    def predict() -> None:
        """Here only to be documented: `Predicting` answers first."""

    @app.get("/model", response_model=Report, responses=no_model)
    def model() -> Response:
        """The report on the served model, as streamsgd show --json prints it."""
        return answer(served_by(feed).report)

    @app.get("/metrics", response_class=PlainTextResponse, summary="Metrics")
    def prometheus() -> Response:
        """Requests, and the served model, for Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    @app.get("/healthz")
    async def liveness() -> Response:
        """Always 200 while the server runs, even through an outage of Kafka."""
        return answer({"status": "ok", "kafka_reachable": feed.kafka_reachable})

    @app.get("/readyz", responses=no_model)
    async def readiness() -> Response:
        """200 once there is a model to answer from."""
        is_ready = feed.served is not None
        return answer({"status": "ready"}) if is_ready else answer({"detail": "No model yet."}, 503)

    @app.get("/dashboard.json", include_in_schema=False)
    def dashboard() -> Response:
        return answer(state_of(feed), headers={"Cache-Control": "no-store"})

    @app.exception_handler(RefusedError)
    async def refuse(_: Request, refusal: RefusedError) -> Response:
        return refusal.response

    return app
