package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.util.Arrays;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.protonj2.client.Client;
import org.apache.qpid.protonj2.client.ConnectionOptions;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * Tests that WebSocket frames stay within the limits of both Java clients, which close the
 * connection otherwise.
 */
class WebSocketTest extends JmsTest {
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
