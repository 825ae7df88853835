"""The workloads that `ferrymq perf` generates. Each is the same for every broker."""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..brokers import Feature, scheme
from ..process import Command
from .record import Result
from .run import Run, finish, started
from .sampling import group_pids, sample


@dataclass(frozen=True)
class Load:
    """A `ferrymq perf` load.

    Its addresses are added later, because each broker has its own form.
    """

    options: str
    producer: str | None = None
    """The producer's protocol. `None` selects the broker's faster protocol."""
    consumers: tuple[str, ...] = ()
    """The protocols of the consumers, which use them in turn."""
    transport: str = "tcp"
    topic: tuple[str, str] | None = None
    """The topic to send to and the topic to subscribe to, if the row does not use its queue."""
    many_queues: bool = False
    queue_wildcard: bool = False
    """Whether the consumer names the `many_queues` with one wildcard."""
    stream: bool = False
    """Whether the row's destination retains its messages, instead of being a queue."""
    replies: bool = False
    count: int | None = None
    """The number of messages to send. `None` sends for a fixed time instead."""
    backlog: int = 0
    """The number of messages that are sent before a consumer connects and the clock starts."""
    messages_per_delivery: int = 1
    gaps: bool = False
    """Whether the reported latency is the time between consecutive deliveries."""

    @property
    def persistent(self) -> bool:
        return "--persistent" in self.options

    def run(self, run: Run) -> Result:
        result, report = run.measure(self.command(run, *self._length(run)))
        if result.figures:
            result.figures.update(report["gap_micros"] if self.gaps else {})
            result.figures["rate"] *= self.messages_per_delivery
            result.figures["cpu"] /= self.messages_per_delivery
        return result

    def command(self, run: Run, *more: str) -> Command:
        limits = [f"--time-limit={run.time_limit}", f"--stall={run.time_limit}"]
        words = [*self._addresses(run), *shlex.split(self.options), *more, *limits, "--json"]
        return [run.programs.binary, "perf", *words]

    def _length(self, run: Run) -> list[str]:
        if self.count is None:
            return [f"--warm-up={run.warm_up}", f"--duration={run.timing.seconds}"]
        backlog = [f"--backlog={self.backlog // run.timing.divisor}"] if self.backlog else []
        return [f"--count={self.count // run.timing.divisor}", *backlog]

    def _addresses(self, run: Run) -> Iterator[str]:
        broker, producer = run.broker, self.producer or run.protocol
        consumers = self.consumers or (run.protocol,)
        if self.topic and Feature.TOPICS in broker.stomp_only:
            producer, consumers = "stomp", ("stomp",)
        if self.topic:
            address_of, (to, source) = broker.topic, self.topic
        elif self.many_queues:
            address_of, to, source = broker.new_queue, *[f"{run.queue}.{{key}}"] * 2
            source = f"{run.queue}.*" if self.queue_wildcard else source
            yield from broker.new_queue_options
        else:
            address_of = broker.stream if self.stream else broker.queue
            to = source = run.queue
        yield from broker.generator_options
        yield f"--producer-url={run.url(scheme(producer, self.transport))}"
        yield f"--to={address_of(producer, to)}"
        for consumer in consumers:
            yield f"--consumer-url={run.url(scheme(consumer, self.transport))}"
            yield f"--from={address_of(consumer, source)}"
        if self.transport == "ws":
            yield from broker.websocket_options
        if self.transport == "tls" and broker.certificate:
            yield f"--tls-ca={broker.certificate.pem}"
        if self.replies:
            yield f"--reply-to={broker.queue(producer, 'replies')}"


@dataclass(frozen=True)
class WithNeighbour:
    """Measures one load while another load saturates a second queue."""

    load: Load
    neighbour: Load
    persistent = False

    def run(self, run: Run) -> Result:
        other = replace(run, queue="neighbour", time_limit=2 * run.time_limit)
        with started(self.neighbour.command(other, "--until-eof")) as process:
            result = self.load.run(run)
            neighbour = finish(process, other.time_limit)
        if neighbour["error"]:
            return replace(result, error=f"for the neighbour, {neighbour['error']}")
        if result.figures:
            # The CPU time is not reported, because nearly all of it went to the neighbour's load.
            del result.figures["cpu"]
            result.figures["neighbour_rate"] = neighbour["rate"]
        return result


@dataclass(frozen=True)
class Backlog:
    """Fills a queue for a fixed time and then drains it. `drain` selects which rate is reported."""

    options: str
    drain: bool

    @property
    def persistent(self) -> bool:
        return "--persistent" in self.options

    def run(self, run: Run) -> Result:
        fill = Load(f"--send-only --seed 1 --confirm 1000 {self.options}")
        command = fill.command(run, f"--duration={run.timing.seconds}")
        filled, report = run.measure(command, rate="send_rate")
        if filled.error:
            return replace(filled, figures={} if self.drain else filled.figures)
        drain = Load(f"--receive-only --seed 1 --ack batch --count {report['confirmed']}")
        drained, _ = run.measure(drain.command(run))
        result = drained if self.drain else replace(filled, error=drained.error)
        if result.figures:
            result.figures["backlog"] = report["confirmed"]
        return result


@dataclass(frozen=True)
class Overflow:
    """Times the sends to a full queue, and then checks that it holds only the newest messages."""

    cap: int
    """The number of messages that the broker's settings let the queue hold."""
    count: int
    persistent = False

    def run(self, run: Run) -> Result:
        # The measured messages push out all those of the warm-up, which have another seed.
        warm_up = Load("--send-only --confirm 1000").command(run, f"--duration={run.warm_up}")
        warmed, _ = run.measure(warm_up, rate="send_rate")
        if warmed.error:
            return replace(warmed, figures={})
        count = self.count // run.timing.divisor
        same = "--seed=1", f"--count={count}"
        fill = Load("--send-only --confirm 1000").command(run, *same)
        filled, _ = run.measure(fill, rate="send_rate")
        if filled.error:
            return filled
        drain = Load(f"--receive-only --ack batch --dropped {count - self.cap}").command(run, *same)
        with started(drain) as process:
            error = finish(process, run.time_limit + 2)["error"]
        return replace(filled, figures={}, error=error) if error else filled


@dataclass(frozen=True)
class Replay:
    """Times a new subscriber's replay of retained messages, after one replay as a warm-up."""

    count: int
    persistent = False

    @staticmethod
    def streams(row: str) -> tuple[str, str]:
        return f"{row}.warm-up", f"{row}.measured"

    def run(self, run: Run) -> Result:
        options = "--replay --confirm 1000 --ack batch"
        load = Load(options, stream=True, count=self.count, backlog=self.count)
        warm_up, measured = (replace(run, queue=name) for name in self.streams(run.queue))
        warmed = load.run(warm_up)
        return warmed if warmed.error else load.run(measured)


@dataclass(frozen=True)
class Idle:
    """Measures the CPU and memory use of a new broker that has no clients."""

    persistent = False

    def run(self, run: Run) -> Result:
        time.sleep(run.warm_up)
        pids = group_pids(run.instance.server.pid)
        before = sample(pids)
        time.sleep(run.timing.seconds)
        after = sample(pids)
        busy = (after.cpu - before.cpu) / (after.at - before.at)
        return Result({"memory": after.memory, "busy": busy})


@dataclass(frozen=True)
class IdleConnections:
    """Measures the memory per logged-in idle connection, with half of them on each protocol."""

    count: int
    transport: str = "tcp"
    persistent = False

    def run(self, run: Run) -> Result:
        count = self.count // run.timing.divisor
        before = sample(group_pids(run.instance.server.pid))
        load = Load(f"--idle {count} --rate 10", None, ("stomp", "amqp"), self.transport)
        result = load.run(run)
        if result.error:
            return replace(result, figures={})
        memory = result.figures["memory"]
        return replace(result, figures={"memory": memory, "each": (memory - before.memory) / count})
