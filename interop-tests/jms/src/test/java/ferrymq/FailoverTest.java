package ferrymq;

import static org.junit.jupiter.api.Assertions.assertTrue;

import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.Test;

/** Tests Qpid JMS's failover transport, which stops retrying after an authentication error. */
class FailoverTest extends JmsTest {
  @Test
  void aLoginThatTimesOutIsTriedAgain() throws Exception {
    configure("[limits]\nlogin_time = '2s'");
    var protocolHeaderSize = 8;
    var stalling = new FaultProxy(broker, protocolHeaderSize);
    var uris = "amqp://127.0.0.1:" + stalling.port() + ",amqp://127.0.0.1:" + broker.port();
    var factory = new JmsConnectionFactory("failover:(" + uris + ")?failover.maxReconnectAttempts=3");
    try (var connection = factory.createConnection()) {
      send(connection.createSession(), queue, "m");
    }
    expectQueued(queue, "m");
    stalling.cut();
    assertTrue(stalling.hasAcceptedClient(), "the client never tried the stalling route");
  }
}
