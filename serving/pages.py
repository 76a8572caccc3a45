"""What concerns browsers: the playground's files, and keeping other sites' pages away from a server on loopback."""

import contextlib
import ipaddress
from importlib import resources
from urllib.parse import urlsplit

from aiohttp import web

from .models import Models
from .protocol import Code, RequestError
from .settings import ServerSettings

PLAYGROUND = "/playground"
_FILES = {
    PLAYGROUND: ("page.html", "text/html"),
    f"{PLAYGROUND}/page.css": ("page.css", "text/css"),
    f"{PLAYGROUND}/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def playground(path: str, models: Models) -> web.Response:
    if path == f"{PLAYGROUND}/":
        raise web.HTTPFound(f"..{PLAYGROUND}")
    if path == f"{PLAYGROUND}/models":
        described = [{"name": each.name, "version": each.version, "settings": each.stamp} for each in models.latest()]
        return web.json_response(described, headers=_HEADERS)
    if path not in _FILES:
        raise web.HTTPNotFound
    name, kind = _FILES[path]
    body = (resources.files(__package__) / "playground" / name).read_bytes()
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)


class SiteCheck:
    """Any page can make a browser post to loopback, and by a DNS name of its own that points there, read the reply."""

    def __init__(self, settings: ServerSettings) -> None:
        self._applies, self._allows_origins = _is_loopback(settings.host), settings.rest_api_enable_cors_support
        self._allowed = {_host_name(name.strip()) for name in settings.allowed_hosts.split(",") if name.strip()}

    def __call__(self, request: web.BaseRequest) -> None:
        if not self._applies:
            return
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if not _is_loopback(name := _host_name(host)) and name not in self._allowed:
            raise RequestError(
                "This server listens on loopback, and the Host header names another. Behind a proxy, give its name in"
                " --allowed_hosts",
                Code.PERMISSION_DENIED,
            )
        site = (origin or "").partition("://")[2].lower()
        if origin and not (self._allows_origins or site == host.lower() or _host_name(site) in self._allowed):
            raise RequestError(
                "Pages of other origins may not call this server without --rest_api_enable_cors_support",
                Code.PERMISSION_DENIED,
            )


def _host_name(address: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{address}").hostname or "?"
    return "?"


def _is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
