package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.Message;
import jakarta.jms.StreamMessage;
import java.util.HexFormat;
import java.util.List;
import org.apache.qpid.protonj2.client.Client;
import org.junit.jupiter.api.Test;

/** Tests that the broker repairs messages that Qpid JMS would discard or truncate as sent. */
class UnusualMessageTest extends JmsTest {
  /** An amqp-value section with the string "m". */
  private static final String TEXT = "005377 a1016d";

  /** A message-annotations section with x-opt-jms-msg-type, without the value's last byte. */
  private static final String TYPE = "005372 c11702 a312782d6f70742d6a6d732d6d73672d74797065 51";

  @Test
  void aMessageWithUnreadableHeadersIsRepaired() throws Exception {
    var stringAnnotationKey = "005372 c10602 a1016b 5401";
    var numericAnnotationKey = "005372 c10502 5307 5401";
    var longHeader = "005370 c00706" + "40".repeat(6);
    var longProperties = "005373 c00f0e" + "40".repeat(14);
    var labelledAsMap = TYPE + "02";
    for (var start :
        List.of(
            stringAnnotationKey, numericAnnotationKey, longHeader, longProperties, labelledAsMap)) {
      assertEquals("m", relay(start + TEXT).getBody(String.class), start);
    }
  }

  @Test
  void aPropertyWhoseNameIsASymbolIsReadable() throws Exception {
    assertEquals(1, relay("005374 c10602 a3016b 5401" + TEXT).getIntProperty("k"));
  }

  @Test
  void aBodyOfSeveralSectionsArrivesWhole() throws Exception {
    var bytes = relay("005375 a00101" + "005375 a00102");
    assertArrayEquals(new byte[] {1, 2}, bytes.getBody(byte[].class));
    var stream = (StreamMessage) relay(TYPE + "04" + "005376 c003015401" + "005376 c003015402");
    assertEquals(List.of(1, 2), List.of(stream.readInt(), stream.readInt()));
  }

  /** Sends these encoded sections with ProtonJ2, and receives them with Qpid JMS. */
  private Message relay(String hex) throws Exception {
    try (var client = Client.create();
        var connection = client.connect("127.0.0.1", broker.port())) {
      var message = connection.openStreamSender("orders").beginMessage();
      try (var output = message.rawOutputStream()) {
        output.write(HexFormat.of().parseHex(hex.replace(" ", "")));
      }
      message.tracker().awaitAccepted(TIMEOUT_MS, MILLISECONDS);
    }
    try (var consumer = session.createConsumer(queue)) {
      return receive(consumer);
    }
  }
}
