"""A real Prometheus and Alertmanager on loopback, with the configuration in deploy/."""

import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import psutil
import yaml
from prometheus_client import start_http_server

from support.outside import ROOT, program
from support.running import eventually, fetch, run

CONFIG = ROOT / "deploy/prometheus"


@dataclass
class Watchers:
    prometheus: str
    received: list  # The alerts that reached the webhook.

    def query(self, expression):
        try:
            reply = fetch(f"http://{self.prometheus}/api/v1/query?query={quote(expression)}")
        except OSError:
            return []  # Still starting.
        return [(s["metric"], float(s["value"][1])) for s in json.loads(reply)["data"]["result"]]


@contextmanager
def watching(targets, folder, scrape="500ms", evaluation="500ms"):
    """Only the addresses and the waits differ from deploy/."""
    with ExitStack() as stack:
        webhook, received = stack.enter_context(_webhook())
        routing = yaml.safe_load((CONFIG / "alertmanager.yml").read_text())
        routing["route"] |= {"group_wait": "0s", "group_interval": "1s"}
        routing["receivers"][0]["webhook_configs"] = [{"url": webhook}]
        (folder / "alertmanager.yml").write_text(json.dumps(routing))
        flags = "--config.file=alertmanager.yml --storage.path=alerts --cluster.listen-address="
        alertmanager = stack.enter_context(_listening("prometheus-alertmanager", flags, folder))

        rules = re.sub(r"for: \d+m", "for: 1s", (CONFIG / "rules.yml").read_text())
        (folder / "rules.yml").write_text(rules)
        config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": scrape, "evaluation_interval": evaluation}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
        config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager]
        (folder / "prometheus.yml").write_text(json.dumps(config))
        flags = "--config.file=prometheus.yml --storage.tsdb.path=db --rules.alert.resend-delay=1s"
        prometheus = stack.enter_context(_listening("prometheus", flags, folder))

        watchers = Watchers(prometheus, received)
        eventually(lambda: len(watchers.query("up == 1")) == len(targets), 60)
        yield watchers


@contextmanager
def _listening(name, flags, folder):
    """Its address. It takes a port itself, since one that we chose could be gone by then."""
    command = [program(name), *flags.split(), "--web.listen-address=127.0.0.1:0"]
    with psutil.Popen(command, cwd=folder) as process:

        def ports():
            assert process.poll() is None, f"{name} did not start"
            return [c.laddr.port for c in process.net_connections() if c.status == "LISTEN"]

        try:
            eventually(ports)
            yield f"127.0.0.1:{ports()[0]}"
        finally:
            if process.poll() is None:
                process.terminate()


@contextmanager
def exporting(registry):
    server, _ = start_http_server(0, "127.0.0.1", registry)
    with server:
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def _webhook():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(body["alerts"])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", received
        finally:
            server.shutdown()


def evaluate_rules(series, expression, minutes, folder):
    """One number, from the real rules on these series, which have a value each minute."""
    test = {
        "interval": "1m",
        "input_series": [{"series": s, "values": " ".join(map(str, v))} for s, v in series.items()],
        # promtool prints a result only where it expected another.
        "promql_expr_test": [{"expr": expression, "eval_time": f"{minutes}m", "exp_samples": []}],
    }
    path = folder / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(CONFIG / "rules.yml")], "tests": [test]}))
    roomy = os.environ | {"GOGC": "800"}  # It would spend a quarter of its time collecting garbage.
    result = run(program("promtool"), "test", "rules", path, env=roomy)
    (value,) = re.findall(r"got: \{\} (\S+)", result.stdout + result.stderr)
    return float(value)
