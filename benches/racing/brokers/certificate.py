"""The TLS certificate that every broker in a race presents."""

from dataclasses import dataclass
from pathlib import Path

from ..process import LOOPBACK, run


@dataclass(frozen=True)
class Certificate:
    """A self-signed certificate for the loopback address, which is deleted after the race."""

    pem: Path
    key: Path
    store: Path
    """A PKCS #12 key store with the certificate and the key, for the Java brokers."""

    PASSWORD = "racing"

    @classmethod
    def make(cls, directory: Path) -> "Certificate":
        made = cls(directory / "certificate.pem", directory / "key.pem", directory / "store.p12")
        curve = ["-pkeyopt", "ec_paramgen_curve:P-256"]
        run(["openssl", "genpkey", "-algorithm", "EC", *curve, "-out", made.key])
        subject = ["-subj", "/CN=race", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
        subject += ["-addext", "basicConstraints=CA:FALSE"]
        run(["openssl", "req", "-x509", "-days", "2", *subject, "-key", made.key, "-out", made.pem])
        files: list[str | Path] = ["-in", made.pem, "-inkey", made.key, "-out", made.store]
        run(["openssl", "pkcs12", "-export", *files, "-passout", f"pass:{cls.PASSWORD}"])
        return made
