import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from circe_torch.experiments.data.files import PublishedFile

CONTENT = b"a,b\n1,2\n" * 1000
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/absent":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if self.path == "/cut" else CONTENT)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    file = PublishedFile("set/rows.csv", f"{server.url}/rows", CHECKSUM)
    assert file.fetch() == file.fetch() == tmp_path / "set/rows.csv"
    assert file.fetch().read_bytes() == CONTENT
    assert server.requests == ["/rows"]


@pytest.mark.parametrize(
    ("route", "checksum"), [("rows", "0" * 64), ("cut", CHECKSUM), ("cut", None), ("absent", None)]
)
def test_a_bad_download_leaves_nothing_and_says_what_to_do(server, tmp_path, route, checksum):
    with pytest.raises(FileNotFoundError) as error:
        PublishedFile("set/rows.csv", f"{server.url}/{route}", checksum).fetch()
    assert f"from {server.url}/{route} and save it as {tmp_path / 'set/rows.csv'}" in str(
        error.value
    )
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_each_mirror_is_tried_in_turn(server):
    mirrors = tuple(f"{server.url}/{route}" for route in ("cut", "rows", "spare"))
    file = PublishedFile("set/rows.csv", f"{server.url}/absent", CHECKSUM, mirrors)
    assert file.fetch().read_bytes() == CONTENT
    assert server.requests == ["/absent", "/cut", "/rows"]


def test_without_a_connection_the_error_names_the_place(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(FileNotFoundError, match=r"rows\.csv is missing") as error:
        PublishedFile("set/rows.csv", server.url, CHECKSUM).fetch()
    assert str(tmp_path / "set/rows.csv") in str(error.value)


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_the_users_copy_is_used_and_never_replaced(server, tmp_path, name):
    own = gzip.compress(b"edited") if name.endswith("gz") else b"edited"
    (tmp_path / name).write_bytes(own)
    assert PublishedFile("rows.csv", server.url, CHECKSUM).fetch().read_bytes() == own
    assert not server.requests
