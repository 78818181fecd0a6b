"""The routes. Those written `def` may have to work out a report, and so run in a thread."""

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from streamsgd import __version__
from streamsgd.engine.report import Report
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
    predict = Predicting(feed, metrics).route
    no_model = openapi.refusals(openapi.NO_MODEL)
    # The bare route comes first and answers, without FastAPI's search for dependencies. Its twin
    # below is there to be documented.
    routes = [Route("/predict", predict, methods=["POST"]), *files]
    app = FastAPI(title="streamsgd", version=__version__, docs_url=None, redoc_url=None)
    app.router.routes[:0] = routes
    app.post("/predict", **openapi.PREDICT)(predict)

    @app.get("/model", response_model=Report, responses=no_model)
    def model() -> Response:
        """The report on the served model, as `streamsgd show --json` prints it."""
        return answer(served_by(feed).report)

    @app.get("/metrics", response_class=PlainTextResponse, summary="Metrics")
    def prometheus() -> Response:
        """For Prometheus."""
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

    public = {"/healthz", "/readyz", "/openapi.json", *(file.path for file in files)}
    if access.token:
        openapi.require_token(app.openapi(), but_for=public)
    return Guard(app, access, public)
