"""Templates, and the route that gives every answer its checks, headers and error page."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gpufleet.errors import GpufleetError
from gpufleet.planning.fleet import on_kubernetes
from gpufleet.records.base import utc_now
from gpufleet.spec.values import format_duration
from gpufleet_control.api import Forbidden
from gpufleet_control.dashboard import browsers
from gpufleet_control.dashboard.sessions import KEY_HEADER, SignedOut
from gpufleet_control.reports.units import ago


def _briefly(seconds: float) -> str:
    return " ".join(format_duration(seconds).split()[:2])


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    dollars=lambda amount: f"${amount:,.2f}",
    briefly=_briefly,
    ago=ago,
    seconds_ahead=lambda moment: max(0, round((moment - utc_now()).total_seconds())),
    segment=lambda name: quote(name, safe=""),
)
_TEMPLATES.tests["on_kubernetes"] = on_kubernetes


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    visit = getattr(request.state, "visit", None)
    project = request.path_params.get("project")
    if not (visit and project in visit.caller.roles):
        project = None
    shared = {"visit": visit, "project": project, "root": f"/p/{project}", "solo": request.app.state.solo}
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(shared | values), status)


class _Page(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                browsers.require_own_host(request)
                if request.method != "GET":
                    browsers.require_own_site(request)
                response = await handle(request)
            except (HTTPException, GpufleetError, RequestValidationError) as error:
                response = _explain(request, error)
            for name, value in browsers.HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return guarded


def page_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_Page, include_in_schema=False)


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, text = 400, f"This address has a bad `{error.errors()[0]['loc'][-1]}`."
    else:
        status, text = 403 if isinstance(error, Forbidden) else 400, str(error)
    if KEY_HEADER in request.headers or not browsers.is_navigation(request) or status == 421:
        return PlainTextResponse(text, status)
    if isinstance(error, SignedOut):
        return RedirectResponse(f"/login?{urlencode({'next': request.url.path})}", 303)
    return render(request, "error", status, problem=text, missing=status == 404)
