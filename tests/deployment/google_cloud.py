"""A stand-in for parts of Google Cloud on 127.0.0.1, and an environment that confines gcloud to it."""

import base64
import email
import hashlib
import http.server
import io
import json
import re
import tarfile
import urllib.parse

BUCKET = "my-bucket"  # The only one that exists.


class GoogleCloud(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}  # In the order of their arrival.
        self.calls = []  # Vertex AI's, as (path, body).
        self.operations = {}
        self.repositories = {}  # Artifact Registry's.
        self.builds = []
        self.strays = []  # Requests for anything else.
        self.refusal = None  # What Vertex AI says instead of obeying.

    def environment(self, config_dir):
        port = self.server_address[1]
        address = f"127.0.0.1:{port}"
        return {
            "CLOUDSDK_CONFIG": str(config_dir),
            "HOME": str(config_dir),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_AIPLATFORM": f"http://{address}/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_ARTIFACTREGISTRY": f"http://{address}/registry/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDBUILD": f"http://{address}/build/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"http://{address}/storage/v1/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE_GRPC": f"http://{address}/",
            "CLOUDSDK_STORAGE_USE_GRPC_IF_AVAILABLE": "false",
            "CLOUDSDK_STORAGE_PROCESS_COUNT": "1",
            "CLOUDSDK_STORAGE_MAX_RETRIES": "0",
            "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CLOUDSDK_SURVEY_DISABLE_PROMPTS": "true",
            # Whatever has no override comes here too, and counts as a stray.
            "CLOUDSDK_PROXY_TYPE": "http",
            "CLOUDSDK_PROXY_ADDRESS": "127.0.0.1",
            "CLOUDSDK_PROXY_PORT": str(port),
            "http_proxy": f"http://{address}",
            "https_proxy": f"http://{address}",
            # It asks the metadata server even when told not to.
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_IP": address,
            "NO_GCE_CHECK": "true",
        }

    def answer(self, method, url, headers, body):
        path = urllib.parse.unquote(url.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if found := re.fullmatch(r"(?:/upload)?/storage/v1/b/([^/]+)(.*)", path):
            return self._storage(method, found[1], found[2], query, headers, body)
        if found := re.fullmatch(r"/v1(?:beta1)?/(projects/[^/]+/locations/[^/]+)/(.*)", path):
            return self._vertex(method, found[1], found[2], query, body)
        if found := re.fullmatch(r"/registry/v1/(projects/[^/]+/locations/[^/]+)/(.*)", path):
            return self._registry(method, found[1], found[2], query, body)
        if found := re.fullmatch(r"/build/v1/projects/([^/]+)/locations/[^/]+/builds.*", path):
            return self._build(method, found[1], body)
        if not path.startswith("/computeMetadata"):
            self.strays.append(f"{method} {url.geturl()}")
        return _error(404, "not here")

    def _storage(self, method, bucket, rest, query, headers, body):
        if bucket != BUCKET:
            return _error(404, "The specified bucket does not exist.")
        if query.get("uploadType") == "media":
            self.objects[f"gs://{bucket}/{query['name']}"] = body
            return 200, self._object(bucket, query["name"])
        if method == "POST":
            upload = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
            boundary = upload.get_boundary().strip("'").encode()
            # Split by hand, as the email package would rewrite the line ends inside a binary part.
            metadata, content = (part.split(b"\n\n", 1)[1][:-1] for part in body.split(b"--" + boundary)[1:3])
            name = json.loads(metadata).get("name") or query["name"]
            self.objects[f"gs://{bucket}/{name}"] = content
            return 200, self._object(bucket, name)
        names = [url.split("/", 3)[3] for url in self.objects]
        if rest == "/o":
            listed = [name for name in names if name.startswith(query.get("prefix", ""))]
            return 200, {"items": [self._object(bucket, name) for name in listed]}
        if rest.startswith("/o/"):
            return (200, self._object(bucket, rest[3:])) if rest[3:] in names else _error(404, "no object")
        return 200, {"name": bucket, "bucket": bucket, "location": "US", "locationType": "multi-region"}

    def _object(self, bucket, name):
        content = self.objects[f"gs://{bucket}/{name}"]
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {
            "bucket": bucket,
            "name": name,
            "size": str(len(content)),
            "md5Hash": digest,
            "generation": "1",
        }

    def _registry(self, method, parent, rest, query, body):
        if method == "POST":
            name = f"{parent}/repositories/{query['repositoryId']}"
            if name in self.repositories:
                return _error(409, "the repository already exists")
            self.repositories[name] = json.loads(body) | {"name": name}
        if method == "POST" or rest.startswith("operations/"):
            created = list(self.repositories.values())[-1]
            return 200, {"name": f"{parent}/operations/1", "done": True, "response": created}
        found = self.repositories.get(f"{parent}/{rest}")
        return (200, found) if found else _error(404, "no such repository")

    def _build(self, method, project, body):
        if method == "GET":
            return 200, self.builds[-1]
        build = json.loads(body)
        host, owner, repository, _ = build["images"][0].split("/")
        name = f"projects/{owner}/locations/{host.removesuffix('-docker.pkg.dev')}/repositories/{repository}"
        can_push = self.repositories.get(name, {}).get("format") == "DOCKER"
        build |= {"id": "1", "projectId": project, "options": {"logging": "NONE"}}
        self.builds.append(build | {"status": "SUCCESS" if can_push else "FAILURE"})
        return 200, {"name": "operations/1", "metadata": {"build": self.builds[-1]}}

    def source_of(self, build):
        """Takes the build's archive out of the bucket."""
        where = build["source"]["storageSource"]
        content = self.objects.pop(f"gs://{where['bucket']}/{where['object']}")
        return tarfile.open(fileobj=io.BytesIO(content))

    def _vertex(self, method, parent, rest, query, body):
        if method == "GET":
            if "operations/" in rest:
                return 200, self.operations[rest.rsplit("/", 1)[1]]
            return 200, {
                "name": f"{parent}/{rest}",
                "supportedDeploymentResourcesTypes": ["DEDICATED_RESOURCES"],
            }
        if self.refusal:
            return _error(403, self.refusal)
        fields = json.loads(body)
        self.calls.append((f"{parent}/{rest}", fields | query))
        if rest == "models:upload":
            resource = f"{parent}/models/{fields['modelId']}"
            result = {"model": resource}
        elif rest == "endpoints":
            resource = f"{parent}/endpoints/{query['endpointId']}"
            result = {"name": resource}
        else:
            resource = f"{parent}/{rest.split(':')[0]}"
            result = {"deployedModel": {"id": "77"}}
        number = str(len(self.calls))
        self.operations[number] = {
            "name": f"{resource}/operations/{number}",
            "done": True,
            "response": result,
        }
        return 200, self.operations[number]


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.answer(self.command, urllib.parse.urlsplit(self.path), self.headers, body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _answer

    def log_message(self, *arguments):
        pass
