"""Sends requests that can be found again in the log, and reads their lines."""

import json
import re
import secrets
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from tests.support.mesh import wait_until


def fields_of(line):
    if line.startswith("{"):
        return json.loads(line)
    pairs = re.findall(r' (\w+)=("(?:\\.|[^"])*"|\S+)', line)
    return {name: json.loads(v) if re.fullmatch(r'".*|[\d.]+', v) else v for name, v in pairs}


def line_of(mesh, id):
    """The fields of the one request line that has this id."""

    def lines():
        return [line for line in mesh.output.splitlines() if id in line and "total_ms" in line]

    (line,) = wait_until(lines, f"the line of {id}")
    return fields_of(line)


@contextmanager
def posted(mesh, body, route="/v1/completions", key=None):
    """Yields the request's X-Request-Id, and its connection."""
    id, data = f"mine-{secrets.token_hex(8)}", body if isinstance(body, bytes) else json.dumps(body)
    headers = {"X-Request-Id": id} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(HTTPConnection(mesh.http, timeout=60)) as connection:
        connection.request("POST", route, data, headers)
        yield id, connection


def logged(mesh, *arguments, **options):
    """Sends a request. Returns its line's fields and its reply's text."""
    with posted(mesh, *arguments, **options) as (id, connection):
        response = connection.getresponse()
        text = response.read().decode()
    line = line_of(mesh, id)
    assert (line["id"], line["status"]) == (response.headers["x-request-id"], response.status)
    assert line_of(mesh, line["id"]) == line
    return line, text
