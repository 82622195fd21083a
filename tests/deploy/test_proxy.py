"""Real traffic through HAProxy with the shipped configuration, and Prometheus's own check of its files."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import trustme
import yaml

import gradwire
from tests.support.cluster import Load, issue, loopback_hosts, name_server
from tests.support.servers import calls_served, server_process, unused_address, wait_until
from tests.support.training import bits_of, train

pytestmark = pytest.mark.deploy

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_haproxy_loses_no_call_to_a_kill_a_freeze_and_a_restart(program, tmp_path):
    authority, hosts, address = trustme.CA(), loopback_hosts(3), unused_address()
    (tmp_path / "tls.pem").write_bytes(b"".join(issue(authority, "127.0.0.1")))
    (tmp_path / "tokens").write_text("s3cret\n")
    tls = gradwire.TLS(ca=authority.cert_pem.bytes())
    with contextlib.ExitStack() as stack:

        def start(index):
            flags = "--token-file", tmp_path / "tokens", "--metrics-listen", f"{hosts[index]}:9464"
            return stack.enter_context(server_process(*flags, listen=f"{hosts[index]}:50051"))

        replicas = [start(index) for index in range(3)]
        env = {
            "LISTEN": address,
            "TLS_PEM": tmp_path / "tls.pem",
            "DNS_SERVER": stack.enter_context(name_server(hosts)),
        }
        proxy = stack.enter_context(
            subprocess.Popen([program("haproxy"), "-db", "-f", DEPLOY / "haproxy.cfg"], env=os.environ | env)
        )
        stack.callback(proxy.kill)

        client = stack.enter_context(gradwire.Client(address, token="s3cret", tls=tls, timeout=45, connect_timeout=30))
        with Load(client) as load:
            wait_until(lambda: all(calls_served(replica) > 20 for replica in replicas))
            with pytest.raises(gradwire.AuthenticationError):
                gradwire.Client(address, token="wrong", tls=tls).describe()
            # A job's state is on one replica, and here on the one that is killed about one time in three.
            expected = bits_of(client.fetch(train(client, 10)))
            job = train(client, 10, lambda number: number == 5 and replicas[0].kill())
            assert bits_of(client.fetch(job)) == expected
            load.goes_on()
            replicas[1].send_signal(signal.SIGSTOP)
            load.goes_on()
            replicas[0] = start(0)
            wait_until(lambda: calls_served(replicas[0]) > 20)
            replicas[2].terminate()
            assert replicas[2].wait(30) == 0
            load.goes_on()


def test_haproxy_lets_a_call_be_silent_for_weeks():
    timeouts = re.findall(r"^ *timeout (?:client|server) +(\S+)", (DEPLOY / "haproxy.cfg").read_text(), re.MULTILINE)
    assert timeouts == ["24d"] * 2  # the test above shows that it accepts so much


def test_prometheus_parses_the_dashboards_queries_and_grafana_is_given_it(program, tmp_path):
    panels = json.loads((DEPLOY / "grafana/dashboards/gradwire.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([program("promtool", "prometheus"), "check", "rules", tmp_path / "rules.yml"], check=True)

    (source,) = yaml.safe_load((DEPLOY / "grafana/datasources/prometheus.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    (provider,) = yaml.safe_load((DEPLOY / "grafana/dashboards/provider.yml").read_text())["providers"]
    volumes = yaml.safe_load((DEPLOY / "replicas.yml").read_text())["services"]["grafana"]["volumes"]
    assert f"./grafana:{provider['options']['path'].removesuffix('/dashboards')}:ro" in volumes


def test_prometheus_accepts_its_configuration_and_the_alerts_fire(program, tmp_path):
    subprocess.run([program("promtool", "prometheus"), "check", "config", DEPLOY / "prometheus.yml"], check=True)
    broken = {
        "gradwire_serving": "1x10 stale",
        "gradwire_waiting_rpcs": "1x30",
        'gradwire_calls_total{status="internal"}': "0+1x30",
        'gradwire_refused_rpcs_total{cause="overloaded"}': "0+1x30",
        'gradwire_refused_rpcs_total{cause="unauthenticated"}': "0+100x30",
        'gradwire_queue_seconds_bucket{le="10.0"}': "0x30",
        'gradwire_queue_seconds_bucket{le="30.0"}': "0+1x30",
        'gradwire_queue_seconds_bucket{le="+Inf"}': "0+1x30",
        "gradwire_device_memory_bytes": "99x30",
        "gradwire_device_memory_limit_bytes": "100x30",
    }
    healthy = dict.fromkeys(broken, "1x30") | {
        "gradwire_waiting_rpcs": "0x30",
        "gradwire_device_memory_limit_bytes": "9x30",
    }
    alerts = len(yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"])
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'count(ALERTS{alertstate="firing"}) or vector(0)',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }
        for series, firing in [(broken, alerts), (healthy, 0)]
    ]
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": tests}))
    subprocess.run([program("promtool", "prometheus"), "test", "rules", tmp_path / "test.yml"], check=True)
