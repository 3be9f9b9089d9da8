"""A container's health check: exits with 0 if the server beside it is ready."""

import http.client
import os
import sys
from contextlib import closing

if __name__ == "__main__":
    host, port = os.environ.get("GUARD_HOST", ""), os.environ.get("GUARD_METRICS_PORT", "8002")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host.strip("[]"), host)  # noqa: S104
    try:
        with closing(http.client.HTTPConnection(host.strip("[]"), int(port), timeout=3)) as server:
            server.request("GET", "/readyz")
            status = server.getresponse().status
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"no answer on {host}:{port} ({error}); set the port by GUARD_METRICS_PORT")
    sys.exit(0 if status == http.client.OK else "not ready")
