"""Makes an mTLS handshake with tls.crt, tls.key and ca.crt in each folder, as strictly as Python 3.13 does by default.

It prints a line for each folder, which is "ok" or what is wrong.
"""

import contextlib
import ssl
import sys
from pathlib import Path


def context(folder: Path, purpose: ssl.Purpose) -> ssl.SSLContext:
    made = ssl.create_default_context(purpose, cafile=folder / "ca.crt")
    made.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    made.verify_mode = ssl.CERT_REQUIRED
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    return made


def handshake(folder: Path) -> None:
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context(folder, ssl.Purpose.SERVER_AUTH).wrap_bio(down, up, server_hostname="web.shop.svc")
    server = context(folder, ssl.Purpose.CLIENT_AUTH).wrap_bio(up, down, server_side=True)
    for end in (client, server):
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    server.do_handshake()


def verdict(folder: Path) -> str:
    try:
        handshake(folder)
    except ssl.SSLError as fault:
        return str(fault)
    return "ok"


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(verdict(Path(path)))
