"""The live status page. Start at page.js.

Its files are static and hold no data. The browser fetches that from /status, with the visitor's API key.
"""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI
from starlette.responses import Response

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "api", "dom", "mesh", "events", "prompt")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    for route, (name, media_type) in FILES.items():
        app.get(route, include_in_schema=False)(
            _static_handler(files(__name__).joinpath(name).read_bytes(), media_type)
        )


def _static_handler(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send
