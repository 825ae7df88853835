package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import jakarta.jms.JMSException;
import java.util.Arrays;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.protonj2.client.Client;
import org.apache.qpid.protonj2.client.ConnectionOptions;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * Tests both Java clients over WebSocket. They close the connection if a frame passes their limits.
 */
class WebSocketTest extends JmsTest {
  /** Netty sends the broker's host name as its origin, as a page with a rebound name would. */
  @Test
  void qpidJmsConnectsByAHostNameOnceThatIsAllowed() throws Exception {
    assertThrows(JMSException.class, () -> sendByHostName("refused"));
    configure("allowed_hosts = ['mq.example']");
    sendByHostName("a");
    expectQueued(queue, "a");
  }

  private void sendByHostName(String text) throws JMSException {
    var uri = uri(broker.port()).replace("amqp://127.0.0.1", "amqpws://mq.example");
    try (var connection = new JmsConnectionFactory(uri).createConnection()) {
      send(connection.createSession(), queue, text);
    }
  }

  @ParameterizedTest
  @CsvSource({"10, 10000", "2, 300000"})
  void protonJ2ReceivesABacklogWithItsDefaults(int count, int size) throws Exception {
    var texts = Arrays.stream(numbers(count)).map(n -> n.repeat(size)).toArray(String[]::new);
    send(queue, texts);
    var options = new ConnectionOptions();
    options.transportOptions().useWebSockets(true);
    try (var client = Client.create();
        var connection = client.connect("127.0.0.1", broker.port(), options)) {
      var receiver = connection.openReceiver("orders");
      for (var text : texts) {
        var delivery = receiver.receive(TIMEOUT_MS, MILLISECONDS);
        assertNotNull(delivery, "no message arrived");
        assertEquals(text, delivery.message().body());
      }
    }
  }

  @ParameterizedTest
  @ValueSource(strings = {"amqp.maxFrameSize=1048576", "amqp.maxFrameSize=4096"})
  void qpidJmsReceivesTwoMegabytes(String option) throws Exception {
    var text = "0123456789".repeat(200_000);
    send(queue, text);
    var uri = uri(broker.port(), option).replace("amqp://", "amqpws://");
    try (var connection = new JmsConnectionFactory(uri).createConnection()) {
      connection.start();
      expectOnly(connection.createSession().createConsumer(queue), text);
    }
  }
}
