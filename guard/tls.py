"""Credentials from PEM files, checked first: gRPC itself only says that a handshake failed."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from guard.errors import GuardError


@dataclass(frozen=True)
class Tls:
    """The paths of the PEM files for one side of a TLS connection, as `Client` takes them."""

    ca: str | PathLike[str] | None = None
    """The certificate of the authority that vouches for the other side."""
    cert: str | PathLike[str] | None = None
    """This side's own certificate, which a client needs only for mutual TLS."""
    key: str | PathLike[str] | None = None
    """The private key of `cert`, with no passphrase."""

    def for_server(self) -> grpc.ServerCredentials:
        """Return a gRPC server's credentials. With `ca`, clients must show a certificate."""
        ca, cert, key = self._read()
        if cert is None or key is None:
            raise GuardError("TLS needs the server's certificate; give --tls-cert and --tls-key")
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)

    def for_client(self) -> grpc.ChannelCredentials:
        """Return a gRPC client's credentials. Without `ca`, the public authorities are trusted."""
        ca, cert, key = self._read()
        return grpc.ssl_channel_credentials(ca, key, cert)

    def _ssl_context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        """Return the context for REST, in which the files mean the same as for gRPC."""
        self._read()
        context = ssl.create_default_context(purpose, cafile=self.ca)
        if self.cert is not None:
            context.load_cert_chain(self.cert, self.key, password="")
        if self.ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _read(self) -> list[bytes | None]:
        if (self.cert is None) != (self.key is None):
            raise GuardError(
                f"{self.cert or self.key} is half of a pair; give both a certificate and its key"
            )
        try:
            paths = (self.ca, self.cert, self.key)
            contents = [None if path is None else Path(path).read_bytes() for path in paths]
        except OSError as error:
            raise GuardError(
                f"cannot read {error.filename}: {error.strerror}; give a PEM file"
            ) from error
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.ca is not None:
                context.load_verify_locations(self.ca)
        except ssl.SSLError as error:
            raise GuardError(f"{self.ca} holds no certificate; give a PEM file") from error
        try:
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            raise GuardError(
                f"cannot use {self.cert} with {self.key} ({error.reason or 'unreadable'}); "
                "give a PEM certificate and its own key, with no passphrase"
            ) from error
        return contents
