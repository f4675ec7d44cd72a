"""Keeps other sites' web pages from using a gateway that has no API keys.

A browser sends a page's form or text/plain POST to any address without asking it first, but names the
page in Origin. A page can also point its own host name at this gateway (DNS rebinding). It is then of the
same origin, but Host has its name.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.settings import GatewaySettings
from kvbaton.gateway import page
from kvbaton.gateway.errors import error_response

# Public DNS serves none of these names. The last two are those by which a container reaches its host.
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_FOR_ANY_HOST = ("/health", "/metrics")  # probes and scrapers use names that the gateway cannot know
_PAGE_HEADER = "x-kvbaton-page"  # the live page sends it, since a proxy may leave no other sign of its origin


@dataclass(frozen=True)
class Sites:
    """Those that may use the gateway, beside IP addresses, apps and pages of its own origin."""

    hosts: tuple[str, ...]  # patterns
    origins: tuple[str, ...]

    @classmethod
    def of(cls, settings: GatewaySettings) -> Self | None:
        """None with API keys, which no other site's page has."""
        if settings.api_key:
            return None
        given = [_host_name(host.rpartition("://")[2].rstrip("/")) for host in settings.allowed_hosts]
        hosts = ("*",) if settings.insecure and not given else (*_LOCAL_HOSTS, *given)
        return cls(hosts, settings.allowed_origins)

    def refusal(self, method: str, path: str, headers: Headers) -> KvbatonError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host and path not in _FOR_ANY_HOST and not self._has_host(_host_name(host)):
            return _refusal(f"the host name {excerpt(host)}", "--allowed-hosts")
        # A preflight fails unless its origin is listed. The page's files hold no data, and a browser
        # fetches its scripts with an Origin that a proxy may make look foreign.
        if origin is None or _is_an_apps(origin) or method == "OPTIONS" or path in page.FILES:
            return None
        if not ({origin, "*"}.intersection(self.origins) or _is_same_origin(origin, headers)):
            return _refusal(f"pages of the origin {excerpt(origin)}", "--allowed-origins")
        return None

    def _has_host(self, name: str) -> bool:
        try:
            ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self.hosts)
        return True


class SitesMiddleware:
    def __init__(self, app: ASGIApp, sites: Sites) -> None:
        self._app, self._sites = app, sites

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._sites.refusal(scope["method"], scope["path"], Headers(scope=scope))
        await (error_response(error, scope) if error else self._app)(scope, receive, send)


def _is_an_apps(origin: str) -> bool:
    """Desktop apps and browser extensions have schemes of their own, which no web page can send."""
    scheme, found, _ = origin.lower().partition("://")
    return bool(found) and scheme not in ("http", "https", "file")


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Another origin's page cannot set any of these headers, or only after a preflight."""
    scheme, _, address = origin.lower().partition("://")
    if not (default_port := {"http": ":80", "https": ":443"}.get(scheme)):
        return False
    hosts = {headers[h].partition(",")[0].lower() for h in ("host", "x-forwarded-host") if h in headers}
    is_vouched_for = _PAGE_HEADER in headers or headers.get("sec-fetch-site") == "same-origin"
    return is_vouched_for or not hosts.isdisjoint({address, address + default_port})


def _host_name(host: str) -> str:
    """Without the port, an IPv6 address's brackets and a last dot."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _refusal(what: str, flag: str) -> KvbatonError:
    message = f"A gateway with no API key refuses {what}. If that is yours, list it in {flag}."
    return KvbatonError(message, Code.PERMISSION_DENIED)
