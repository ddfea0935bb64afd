"""The image's health check, since a slim image has no curl. Run as a file, it loads no model code."""

import http.client
import os
import sys

if __name__ == "__main__":
    connection = http.client.HTTPConnection("127.0.0.1", int(os.environ.get("AIP_HTTP_PORT") or 8501))
    connection.request("GET", os.environ.get("AIP_HEALTH_ROUTE") or "/health")
    sys.exit(connection.getresponse().status != http.HTTPStatus.OK)
