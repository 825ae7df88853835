import java.io.File;
import java.util.List;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.region.policy.AbortSlowAckConsumerStrategy;
import org.apache.activemq.broker.region.policy.FixedCountSubscriptionRecoveryPolicy;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.policy.PolicyMap;
import org.apache.activemq.broker.scheduler.memory.InMemoryJobSchedulerStore;
import org.apache.activemq.store.kahadb.KahaDBPersistenceAdapter;

/**
 * Runs ActiveMQ Classic. The arguments are the STOMP and AMQP ports, optionally followed by the
 * ports for STOMP over TLS, AMQP over TLS, WebSocket and OpenWire.
 */
public class Launch {
    private static final String SOCKET =
            "?transport.tcpNoDelay=true&transport.ioBufferSize=65536"
                    + "&transport.socketBufferSize=1048576";
    // Without this transformer, a STOMP consumer gets an AMQP message's raw encoding.
    private static final String JMS = "&transport.transformer=jms";
    // rhea skips SASL unless it has a login.
    private static final String NO_SASL = "&wireFormat.allowNonSaslConnections=true";

    public static void main(String[] ports) throws Exception {
        BrokerService broker = new BrokerService();
        broker.setUseJmx(Boolean.getBoolean("race.jmx"));
        broker.getManagementContext().setCreateConnector(false);
        broker.setAdvisorySupport(false);
        broker.setSchedulerSupport(true);
        // The delayed messages in the race are not persistent, and the default store syncs each.
        broker.setJobSchedulerStore(new InMemoryJobSchedulerStore());
        broker.setPersistenceAdapter(journal());
        broker.setDestinationPolicy(policies());
        broker.getSystemUsage().getMemoryUsage().setPercentOfJvmHeap(70);
        broker.addConnector("stomp://127.0.0.1:" + ports[0] + SOCKET);
        broker.addConnector("amqp://127.0.0.1:" + ports[1] + SOCKET + JMS + NO_SASL);
        if (ports.length > 2) {
            broker.addConnector("stomp+ssl://127.0.0.1:" + ports[2] + SOCKET);
            broker.addConnector("amqp+ssl://127.0.0.1:" + ports[3] + SOCKET + JMS);
            broker.addConnector("ws://127.0.0.1:" + ports[4] + "?websocket.maxBinaryMessageSize=4194304");
            broker.addConnector("tcp://127.0.0.1:" + ports[5] + SOCKET);
        }
        broker.start();
        broker.waitUntilStopped();
    }

    private static KahaDBPersistenceAdapter journal() {
        KahaDBPersistenceAdapter journal = new KahaDBPersistenceAdapter();
        journal.setDirectory(new File("kahadb"));
        journal.setJournalDiskSyncStrategy("always");
        journal.setPreallocationStrategy("zeros");
        return journal;
    }

    private static PolicyMap policies() {
        PolicyEntry queues = new PolicyEntry();
        queues.setQueue(">");
        queues.setMaxPageSize(2_000);
        // The default map remembers only 1,024 groups.
        queues.setMessageGroupMapFactoryType("simple");

        // Classic evaluates a selector on only one page of a queue, so the page must hold the whole
        // backlog.
        PolicyEntry backlog = new PolicyEntry();
        backlog.setQueue("feature-backlog");
        backlog.setMaxPageSize(2_000_000);
        backlog.setExpireMessagesPeriod(0);

        AbortSlowAckConsumerStrategy abort = new AbortSlowAckConsumerStrategy();
        abort.setMaxTimeSinceLastAck(60_000);
        PolicyEntry ackTimeout = new PolicyEntry();
        ackTimeout.setQueue("feature-ack-timeout");
        ackTimeout.setMaxPageSize(queues.getMaxPageSize());
        ackTimeout.setSlowConsumerStrategy(abort);

        FixedCountSubscriptionRecoveryPolicy retention = new FixedCountSubscriptionRecoveryPolicy();
        retention.setMaximumSize(100_000);
        PolicyEntry replay = new PolicyEntry();
        replay.setTopic("feature-replay.>");
        replay.setSubscriptionRecoveryPolicy(retention);

        PolicyMap policies = new PolicyMap();
        policies.setPolicyEntries(List.of(queues, backlog, ackTimeout, replay));
        return policies;
    }
}
