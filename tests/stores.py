"""An object store on loopback, behind a proxy that counts requests and can spoil them."""

import base64
import contextlib
import email.utils
import functools
import hmac
import http.client
import http.server
import json
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import types
from dataclasses import dataclass

SECRETS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXktYXp1cmUta2V5",
}


def use_endpoint(port):
    """Point every store's client at a loopback port. Without keys it would ask the network."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(variables(port))


def variables(port):
    endpoint = f"http://127.0.0.1:{port}"
    account = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": ""}
    return SECRETS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_ENDPOINT": f"{endpoint}/dummy",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            account | {"private_key": "", "private_key_id": ""}
        ),
    }


@contextlib.contextmanager
def moto():
    """Yields the port of moto, an imitation of S3."""
    code = (
        "import logging, sys; from moto.server import ThreadedMotoServer as Server\n"
        "logging.disable(); server = Server('127.0.0.1', 0, verbose=False); server.start()\n"
        "print(server.get_host_and_port()[1], flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def seaweed(program):
    """Yields the port of SeaweedFS's S3 server, with all its parts on loopback."""
    ports = _free_ports(8)
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    command = [program, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-volume.max=200", "-master.volumeSizeLimitMB=1024"]
    command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    # It checks each request's signature against these keys.
    return _serving(command, SECRETS, ports[0])


def azurite(program):
    """Yields the port of Azurite, Microsoft's emulator of Azure's blob storage."""
    (port,) = _free_ports(1)
    command = [program, f"--blobPort={port}", "--disableTelemetry", "--inMemoryPersistence", "-s"]
    account = f"dummy:{SECRETS['AZURE_STORAGE_ACCOUNT_KEY']}"
    return _serving(command, {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": account}, port)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def _serving(command, env, port):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=env, **quiet) as server,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


@dataclass
class Request:
    method: str
    path: str
    received: int = 0
    fault: str | None = None


class Proxy(http.server.ThreadingHTTPServer):
    """`spoil(request)` gives None, or what to do to it.

    That is a status to answer with; "reset", before the server has the request; "lost", after it
    has carried it out; "cut", halfway through its answer; or "late", which passes it on only when
    `release` is called, long after the client has given up.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests, self.spoil = upstream, [], lambda request: None
        self.variables, self._late = variables(self.server_port), []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __reduce__(self):
        """Ranks get the bucket that a test has noted."""
        return functools.partial(types.SimpleNamespace, url=self.url), ()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients get killed."""

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        import boto3  # Slow, and conftest imports this module.

        key, secret, _ = SECRETS.values()
        endpoint = f"http://127.0.0.1:{self.upstream}"
        session = boto3.Session(key, secret, region_name="us-east-1")
        session.client("s3", endpoint_url=endpoint).create_bucket(Bucket=name)
        return f"s3://{name}"

    def new_container(self):
        """On Azurite. obstore cannot make one, so the request is signed here."""
        name, date = f"container-{secrets.token_hex(4)}", email.utils.formatdate(usegmt=True)
        headers = {"x-ms-date": date, "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *(":".join(header) for header in headers.items())]
        text = "\n".join([*lines, f"/dummy/dummy/{name}", "restype:container"]).encode()
        digest = hmac.digest(base64.b64decode(SECRETS["AZURE_STORAGE_ACCOUNT_KEY"]), text, "sha256")
        headers["Authorization"] = f"SharedKey dummy:{base64.b64encode(digest).decode()}"
        answer, body = self.forward("PUT", f"/dummy/{name}?restype=container", b"", headers)
        assert answer.status == 201, body
        return f"az://{name}"

    def forward(self, *request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream, 60)) as link:
            link.request(*request)
            answer = link.getresponse()
            return answer, answer.read()

    def release(self):
        return [self.forward(*request)[0].status for request in self._late]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def _serve(self):
        length, proxy = int(self.headers.get("Content-Length", 0)), self.server
        if len(body := self.rfile.read(length)) < length:
            return self._reset()
        proxy.requests.append(request := Request(self.command, self.path))
        request.fault = fault = proxy.spoil(request)
        whole = self.command, self.path, body, dict(self.headers)
        if fault == "late":
            proxy._late.append(whole)
            fault = 400
        if isinstance(fault, int):
            # As S3 does, it quotes the request's credentials.
            data = f"<Error><Code>Spoilt</Code><Request>{self.headers}</Request></Error>".encode()
            return self._answer(fault, [("Content-Length", len(data))], data)
        if fault == "reset":
            return self._reset()
        answer, data = proxy.forward(*whole)
        if fault == "lost":
            return self._reset()
        skipped = ("transfer-encoding", "connection", "content-length")
        headers = [pair for pair in answer.getheaders() if pair[0].lower() not in skipped]
        size = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
        sent = data[: len(data) // 2] if fault == "cut" else data
        request.received = len(sent)
        self._answer(answer.status, [*headers, ("Content-Length", size)], sent)
        if fault == "cut":
            time.sleep(0.01)
            self._reset()
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
