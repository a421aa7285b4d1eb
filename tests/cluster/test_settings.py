"""Reaching Temporal, and what is said when that fails."""

import asyncio
import os
import ssl
import subprocess

import pytest

from perdure import Agent, ConfigError, Runtime
from perdure.cluster import ClusterError, Temporal, Worker
from perdure.cluster.settings import connection_options, settings_of
from tests.cluster.fleet import WORKER
from tests.support import needs
from tests.support.postgres import free_port


@pytest.mark.parametrize("store", [None, "sqlite:///agents.db"])
def test_a_cluster_refuses_a_store_of_one_machine(store, serve):
    with pytest.raises(ConfigError, match="give postgresql://"):
        Runtime(store, temporal="127.0.0.1:1")
    with pytest.raises(ConfigError, match="give postgresql://"):
        Worker(Agent(serve().model()), store=store, temporal="127.0.0.1:1")


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:7233", "localhost:port", 7233])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Temporal(address)


async def test_an_unreachable_server_is_named_and_the_prompt_is_kept(cluster, serve):
    agent, nowhere = Agent(serve("Late").model()), f"127.0.0.1:{free_port()}"
    run = await (await (await cluster.sender(temporal=nowhere)).session(agent, "s")).send("Go")
    with pytest.raises(ClusterError, match=f"Temporal at {nowhere} cannot be reached: .*refused.*prompt is stored"):
        await run.output()
    assert (await (await (await cluster.session(agent)).resume()).output()).value == "Late"


async def test_an_agent_that_no_worker_has_is_named_and_runs_when_one_starts(cluster, serve):
    model = serve("Late").model()
    await cluster.worker(Agent(model, name="other"))
    runtime = await cluster.sender(temporal=Temporal(cluster.temporal, patience=0.5))
    session = await runtime.session(agent := Agent(model, name="rare"), "s")
    with pytest.raises(ClusterError, match=r"No worker has the agent 'rare'.*perdure worker"):
        await (await session.send("Go")).output()
    await cluster.worker(agent)
    await asyncio.sleep(1)
    assert (await (await session.resume()).output()).value == "Late"


async def test_a_worker_that_has_stopped_is_not_waited_for(cluster, serve):
    agent = Agent(serve("Once").model())
    async with Worker(agent, store=cluster.store, temporal=cluster.temporal):
        await agent.run("Go", runtime=await cluster.sender())
    with pytest.raises(ClusterError, match="No worker has the agent"):
        await agent.run("Go", runtime=await cluster.sender(temporal=Temporal(cluster.temporal, patience=0.5)))


async def test_the_namespace_and_the_task_queue_may_come_from_the_environment(cluster, serve, monkeypatch):
    agent = Agent(serve("Here").model())
    await cluster.worker(agent, temporal=Temporal(cluster.temporal, namespace="other", task_queue="night"))
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "other")
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", "night")
    assert (await agent.run("Go", runtime=await cluster.sender())).value == "Here"
    with pytest.raises(ClusterError, match=r"absent.*Check the namespace"):
        await cluster.worker(agent, temporal=Temporal(cluster.temporal, namespace="absent"))


def certificate(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -addext basicConstraints=CA:FALSE"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-out", cert, "-keyout", key]
    subprocess.run([needs.program("openssl"), *command.split(), *names], check=True, capture_output=True)
    return cert, key


async def test_mutual_tls(cluster, serve, tmp_path):
    """The development server has no TLS, so a loopback relay supplies it."""
    (server_cert, server_key), (cert, key) = certificate(tmp_path, "temporal.test"), certificate(tmp_path, "client")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(server_cert, server_key)
    context.set_alpn_protocols(["h2"])

    async def carry(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*cluster.temporal.split(":"))
        await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client), return_exceptions=True)

    front = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    address, agent = f"127.0.0.1:{front.sockets[0].getsockname()[1]}", Agent(serve("Safe").model())
    right = {"tls_ca": server_cert, "tls_cert": cert, "tls_key": key, "tls_server_name": "temporal.test"}
    await cluster.worker(agent, temporal=Temporal(address, **right))
    assert (await agent.run("Go", runtime=await cluster.sender(temporal=Temporal(address, **right)))).value == "Safe"
    for wrong in ({"tls_ca": cert}, {"tls_server_name": "other.test"}, {"tls_cert": None, "tls_key": None}):
        with pytest.raises(ClusterError, match="TLS") as caught:
            await cluster.worker(agent, temporal=Temporal(address, api_key="s3cret", **right | wrong))
        assert "s3cret" not in str(caught.value)
    with pytest.raises(ConfigError, match=r"absent\.pem cannot be read"):
        await cluster.worker(agent, temporal=Temporal(address, tls_ca=tmp_path / "absent.pem"))
    front.close()


@pytest.mark.parametrize(
    ("store", "status", "message"), [(None, 1, "cannot be reached"), ("sqlite:///a.db", 2, "SQLite")]
)
def test_the_command_fails_in_one_line(postgres_url, serve, store, status, message):
    command = [*WORKER, f"--store={store or postgres_url}", f"--temporal=127.0.0.1:{free_port()}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=needs.ROOT, env=os.environ | serve().environment)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1), done.stderr
    assert message in done.stderr


def options_with(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return connection_options(settings_of("127.0.0.1:1"))


def test_the_variables_mean_what_they_mean_to_temporals_sdk(monkeypatch):
    assert options_with(monkeypatch, TEMPORAL_NAMESPACE="", TEMPORAL_TLS="")["tls"] is False
    assert options_with(monkeypatch, TEMPORAL_API_KEY="dummy-key")["tls"] is True
    assert options_with(monkeypatch, TEMPORAL_TLS="false", TEMPORAL_GRPC_META_X_TEAM="red") == {
        "namespace": "default",
        "api_key": "dummy-key",
        "tls": False,
        "rpc_metadata": {"x-team": "red"},
    }
    pems = {"TEMPORAL_TLS_CLIENT_CERT_DATA": "a certificate", "TEMPORAL_TLS_CLIENT_KEY_DATA": "dummy-private-key"}
    tls = options_with(monkeypatch, TEMPORAL_TLS="true", **pems)["tls"]
    assert (tls.client_cert, tls.client_private_key) == (b"a certificate", b"dummy-private-key")
    assert "dummy" not in repr(settings_of("127.0.0.1:1"))
    with pytest.raises(ConfigError, match="both TEMPORAL_TLS_CLIENT_CERT_PATH"):
        options_with(monkeypatch, TEMPORAL_TLS_CLIENT_CERT_PATH="cert.pem")


def test_a_profile_is_read_only_when_it_is_named(monkeypatch, tmp_path):
    (file := tmp_path / "temporalio" / "temporal.toml").parent.mkdir()
    file.write_text('[profile.default]\nnamespace = "cloud"\napi_key = "dummy-key"\n')
    assert options_with(monkeypatch, XDG_CONFIG_HOME=tmp_path)["api_key"] is None
    assert options_with(monkeypatch, TEMPORAL_PROFILE="default")["namespace"] == "cloud"
    file.write_text('[profile.default]\napi_key = "dummy-key\n')
    with pytest.raises(ConfigError, match="cannot be read") as caught:
        options_with(monkeypatch)
    assert "dummy-key" not in str(caught.value)
