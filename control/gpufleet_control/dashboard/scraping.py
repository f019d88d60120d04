"""`/metrics`. It takes a bearer token, never a session."""

import hmac
import os

from fastapi import APIRouter, Request, Response

from gpufleet.store.project import Home, Store
from gpufleet_control.dashboard.browsers import HEADERS, require_own_host
from gpufleet_control.server.callers import served_projects

router = APIRouter()


@router.get("/metrics", tags=["metrics"], response_class=Response)
def metrics(request: Request) -> Response:
    """Return, for Prometheus, the metrics of the projects that the token may see."""
    from gpufleet_control.reports.prometheus import CONTENT_TYPE, exposition

    home: Home = request.app.state.home
    stores = [Store(home, name) for name in _visible_projects(request, home)]
    for store in stores:
        store.remember_history(request.app.state.histories[store.project])
    return Response(exposition(stores), headers=HEADERS, media_type=CONTENT_TYPE)


def _visible_projects(request: Request, home: Home) -> list[str]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    token = token.strip() if scheme.lower() == "bearer" else ""
    # dstack's two variables mean what they mean there.
    if shared := os.environ.get("DSTACK_PROMETHEUS_AUTH_TOKEN", "").strip():
        if hmac.compare_digest(token.encode(), shared.encode()):
            return served_projects(home)
    elif os.environ.get("DSTACK_ENABLE_PROMETHEUS_METRICS") and not token:
        require_own_host(request)
        return served_projects(home)
    return list(request.app.state.callers.admit(token, request).roles)
