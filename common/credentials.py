"""TLS files and bearer tokens: what a process sends to authenticate, and how it checks its callers."""

import hashlib
import hmac
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from kvbaton.common.errors import Code, KvbatonError

Metadata = tuple[tuple[str, str], ...]
File = str | Path | None


@dataclass(frozen=True)
class Tls:
    """The contents of PEM files. Without `ca`, peers are checked against the system's root certificates."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None = field(repr=False)
    server_name: str | None = None  # to expect in a certificate, instead of the host that was dialled
    mutual: bool = False

    @classmethod
    def read(
        cls, ca: File, cert: File, key: File, server_name: str | None, mutual: bool = False
    ) -> Self | None:
        if not (ca or cert or key or mutual):
            return None
        if bool(cert) != bool(key) or (mutual and not (ca and cert)):
            raise KvbatonError(
                "--tls-cert and --tls-key go together, and --tls-mutual needs both and --tls-ca."
            )
        try:  # gRPC would only fail each connection, without a reason
            context = ssl.create_default_context(cafile=ca)
            if cert:
                context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise KvbatonError(
                f"--tls-ca, --tls-cert or --tls-key cannot be used: {error}. Give PEM files, and the "
                "certificate's own key, unencrypted."
            ) from None
        texts = [Path(path).read_bytes() if path else None for path in (ca, cert, key)]
        return cls(texts[0], texts[1], texts[2], server_name, mutual)

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.cert)

    def for_server(self) -> grpc.ServerCredentials:
        if not (self.key and self.cert):
            raise KvbatonError("With --tls-ca, a service that listens also needs --tls-cert and --tls-key.")
        return grpc.ssl_server_credentials(
            [(self.key, self.cert)], self.ca if self.mutual else None, self.mutual
        )


@dataclass(frozen=True)
class Credentials:
    """What the services use to authenticate to each other."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @property
    def metadata(self) -> Metadata:
        return bearer(self.token)

    @property
    def authenticator(self) -> "Authenticator":
        return Authenticator([self.token] if self.token else [], "mesh token (--mesh-token)")


def bearer(key: str | None) -> Metadata:
    return (("authorization", f"Bearer {key}"),) if key else ()


def is_valid_key(text: str) -> bool:
    """A key must fit both in an HTTP header and in a comma-separated environment variable."""
    return 0 < len(text) <= 1024 and all("!" <= character <= "~" and character != "," for character in text)


def bearer_key(authorization: str | None) -> str | None:
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" and is_valid_key(key.strip()) else None


def slow_hash(secret: str, purpose: bytes, size: int) -> bytes:
    """For what is stored in Redis, whose readers should find it hard to guess the secret."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), purpose, 10_000, size)


class Authenticator:
    """Accepts any of its keys. If it has no keys, it accepts every caller."""

    def __init__(self, keys: Iterable[str], name: str) -> None:
        self._name = name
        self.tenants = {key: slow_hash(key, b"kvbaton", 12).hex() for key in keys}

    def authenticate(self, authorization: str | None) -> str:
        """Returns the key's tenant id, which is the same in every process. It is "" if there are no keys."""
        presented = bearer_key(authorization) or ""
        tenants = [tenant for key, tenant in self.tenants.items() if hmac.compare_digest(key, presented)]
        if self.tenants and not tenants:
            message = (
                f"The {self._name} is {'wrong' if authorization else 'missing'}. Send it as a bearer token."
            )
            raise KvbatonError(message, Code.UNAUTHENTICATED)
        return tenants[0] if tenants else ""
