"""Small inputs that cost a server far more than their size."""

SLOW_REGEX = "((a{1000}){1000}){1000}"


def chained_schema(length):
    """Each array holds a reference to the next. At 1,500 it overflows llguidance's stack."""
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def half_sent(size):
    """The start of an HTTP request whose body lacks its last byte."""
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (size + 1)
        + b" " * size
    )
