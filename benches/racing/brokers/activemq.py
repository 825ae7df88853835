"""Artemis and ActiveMQ Classic, each started from its own jars."""

import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

from ..install import PEERS, conda_package, maven_jars
from ..process import LOOPBACK, Command, await_ports, free_ports, run, server
from .base import Broker, Feature, Instance, write_settings

JAVA = [
    "java",
    "-XX:+UseParallelGC",
    # Artemis's audit log has a line for each message. Its own distribution turns it off too.
    "-Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off",
]
FAST_HEAP = ["-Xms4g", "-Xmx4g"]
GROWING_HEAP = ["-Xms512m", "-Xmx2g"]

ARTEMIS_TCP = "useEpoll=true;tcpNoDelay=true;tcpSendBufferSize=1048576;tcpReceiveBufferSize=1048576"
ARTEMIS_SOCKET = (
    f"anycastPrefix=/queue/;multicastPrefix=/topic/;{ARTEMIS_TCP};"
    "webSocketMaxFramePayloadLength=4194304;"
)
ARTEMIS_PROTOCOLS = {
    "stomp": "protocols=STOMP;connectionTtl=600000",
    # Without amqpMinLargeMessageSize, Artemis passes every message over 100 KiB through a file.
    "amqp": "protocols=AMQP;amqpCredits=2000;amqpLowCredits=1000;amqpMinLargeMessageSize=-1",
    "openwire": "protocols=OPENWIRE;supportAdvisory=false",
    "core": "protocols=CORE",
}


class JavaBroker(Broker):
    warm_up_seconds = 1.5
    warm_up_rounds = 3

    def __init__(self, *, paging: bool = False) -> None:
        """With `paging`, the broker pages large backlogs and its heap grows on demand."""
        self.paging = paging

    def _launch(self, jars: Path, directory: Path, *options: str) -> Command:
        """Returns the JVM command. It compiles the launcher first, so that is not measured."""
        classes = directory / "classes"
        if not classes.exists():
            source = PEERS / self.name / "Launch.java"
            run(["javac", "-proc:none", "-cp", jars / "*", "-d", classes, source])
        heap = GROWING_HEAP if self.paging else FAST_HEAP
        return [*JAVA, *heap, *options, "-cp", f"{classes}:{jars / '*'}", "Launch"]


class Artemis(JavaBroker):
    name = "artemis"
    version = "2.57.0"
    features = Broker.features - {Feature.QUEUE_WILDCARDS, Feature.QUEUE_ARGUMENTS, Feature.REPEATS}
    properties: Mapping[str, object] = {}
    """Broker properties, which override its settings file."""
    amqp_options = ""
    """Further options of the plain AMQP acceptor, each after a semicolon."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        with self._spawned(directory) as instance:
            await_ports(instance.server, [*instance.ports.values()])
            yield instance

    @contextmanager
    def _spawned(
        self, directory: Path, *options: str, more_acceptors: str = "", more_settings: str = ""
    ) -> Iterator[Instance]:
        """Runs one JVM with `options` and extra XML, and yields without waiting for its ports."""
        jars = maven_jars(self.name, self.version)
        stomp, amqp, stomps, amqps, openwire = free_ports(5)
        has_aio = sys.platform == "linux" and platform.machine() == "x86_64"
        environment = {"LD_LIBRARY_PATH": _aio_libraries(jars, directory)} if has_aio else {}
        journal = "ASYNCIO" if has_aio else "NIO"
        # Each Artemis port also accepts WebSocket connections.
        ports = {"stomp": stomp, "amqp": amqp, "stomp+ws": stomp, "amqp+ws": amqp}
        acceptors = [acceptor("stomp", stomp), acceptor("amqp", amqp, self.amqp_options)]
        acceptors.append(more_acceptors)
        if self.certificate:
            tls = f";sslEnabled=true;sslProvider=OPENSSL;keyStorePath={self.certificate.store}"
            tls += f";keyStoreType=PKCS12;keyStorePassword={self.certificate.PASSWORD}"
            acceptors += [acceptor("stomp", stomps, tls), acceptor("amqp", amqps, tls)]
            acceptors.append(acceptor("openwire", openwire))
            ports |= {"stomps": stomps, "amqps": amqps, "openwire": openwire}
        settings = write_settings(
            "artemis/broker.xml",
            directory,
            acceptors="".join(acceptors),
            journal=journal,
            more_settings=more_settings,
        )
        properties = {**({"globalMaxSize": 512 << 20} if self.paging else {}), **self.properties}
        options += tuple(f"-Dbrokerconfig.{key}={value}" for key, value in properties.items())
        command: Command = [*self._launch(jars, directory, *options), settings.as_uri()]
        with server(command, directory / "log", [], environment) as process:
            yield Instance(ports, process, directory / "data")


def acceptor(protocol: str, port: int, more: str = "") -> str:
    options = ARTEMIS_SOCKET + ARTEMIS_PROTOCOLS[protocol] + more
    return f'<acceptor name="{port}">tcp://{LOOPBACK}:{port}?{options}</acceptor>'


def _aio_libraries(jars: Path, directory: Path) -> str:
    """Returns a library path with Artemis's native journal and the libaio that it links to."""
    with ZipFile(next(jars.glob("activemq-artemis-native-*.jar"))) as jar:
        native = Path(jar.extract("lib/linux-x86_64/libartemis-native-64.so", directory))
    return f"{native.parent}:{conda_package('libaio', '0.3.113') / 'lib'}"


class Classic(JavaBroker):
    name = "classic"
    version = "6.3.3"
    features = Broker.features - {Feature.DROP_OLDEST, Feature.QUEUE_ARGUMENTS}
    faster_protocol = "stomp"
    java_options: tuple[str, ...] = ()
    """Further options for its JVM."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        jars = maven_jars(self.name, self.version)
        schemes, options = ["stomp", "amqp"], [*self.java_options]
        if self.certificate:
            schemes += ["stomps", "amqps", "stomp+ws", "openwire"]
            options.append(f"-Djavax.net.ssl.keyStore={self.certificate.store}")
            options.append(f"-Djavax.net.ssl.keyStorePassword={self.certificate.PASSWORD}")
        ports = dict(zip(schemes, free_ports(len(schemes)), strict=True))
        command: Command = [*self._launch(jars, directory, *options), *map(str, ports.values())]
        with server(command, directory / "log", [*ports.values()]) as process:
            if self.certificate:
                ports["amqp+ws"] = ports["stomp+ws"]
            yield Instance(ports, process, directory / "kahadb")

    def queue(self, protocol: str, name: str) -> str:
        return f"queue://{name}" if protocol == "amqp" else super().queue(protocol, name)

    def topic(self, protocol: str, name: str) -> str:
        return f"topic://{name}" if protocol == "amqp" else super().topic(protocol, name)
