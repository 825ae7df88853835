package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.BytesMessage;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.ObjectMessage;
import jakarta.jms.StreamMessage;
import java.net.URI;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQMessage;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests bodies, properties and headers between two OpenWire clients. */
class MessageTest extends OpenWireTest {
  private static final String TEXT = "Färja \uD83D\uDEA2 \0 Åland";

  @ParameterizedTest
  @ValueSource(strings = {"jms.useCompression=false", "jms.useCompression=true"})
  void everyBodyArrivesUnchangedAlsoAfterACrash(String option) throws Exception {
    session = session(option);
    var bytes = session.createBytesMessage();
    bytes.writeUTF(TEXT);
    var map = session.createMapMessage();
    map.setString(TEXT, TEXT);
    map.setString("long", TEXT.repeat(5000));
    map.setChar("char", 'ö');
    map.setObject("nested", Map.of("list", List.of(1, TEXT.repeat(5000))));
    var stream = session.createStreamMessage();
    stream.writeString(TEXT);
    stream.writeShort((short) 7);
    send(queue, session.createMessage(), session.createTextMessage(TEXT), bytes, map, stream);
    send(queue, session.createObjectMessage(TEXT), session.createTextMessage(null));
    crash();

    var consumer = session.createConsumer(queue);
    assertEquals(ActiveMQMessage.class, receive(consumer).getClass());
    expect(consumer, TEXT);
    assertEquals(TEXT, ((BytesMessage) receive(consumer)).readUTF());
    map = (MapMessage) receive(consumer);
    assertEquals(TEXT, map.getString(TEXT));
    assertEquals(TEXT.repeat(5000), map.getString("long"));
    assertEquals('ö', map.getChar("char"));
    assertEquals(Map.of("list", List.of(1, TEXT.repeat(5000))), map.getObject("nested"));
    stream = (StreamMessage) receive(consumer);
    assertEquals(List.of(TEXT, (short) 7), List.of(stream.readObject(), stream.readObject()));
    assertEquals(TEXT, ((ObjectMessage) receive(consumer)).getObject());
    assertNull(textOf(receive(consumer)));
  }

  @Test
  void headersAndTypedPropertiesArriveUnchanged() throws Exception {
    var sent = session.createMessage();
    Map<String, Object> properties =
        Map.of("s", TEXT, "z", true, "b", (byte) 1, "h", (short) 2, "i", 3, "l", 4L, "f", .5f);
    for (var property : properties.entrySet()) {
      sent.setObjectProperty(property.getKey(), property.getValue());
    }
    sent.setJMSCorrelationID(TEXT);
    sent.setJMSType(TEXT);
    sent.setJMSReplyTo(topic);
    session.createProducer(queue).send(sent, DeliveryMode.NON_PERSISTENT, 8, 60_000);

    var received = receive(session().createConsumer(queue, "i = 3 AND s LIKE 'Färja%'"));
    for (var property : properties.entrySet()) {
      assertEquals(property.getValue(), received.getObjectProperty(property.getKey()));
    }
    assertEquals(headers(sent), headers(received));
  }

  @ParameterizedTest
  @ValueSource(strings = {"jms.useCompression=false", "jms.useCompression=true"})
  void aMessageOfNearly100MebibytesArrives(String option) throws Exception {
    var body = new byte[(100 << 20) - 1024];
    for (int index = 0; index < body.length; index += 4099) {
      body[index] = (byte) (index >> 12);
    }
    session = session(option);
    var sent = session.createBytesMessage();
    sent.writeBytes(body);
    send(queue, sent);
    var received = new byte[body.length + 1];
    var size = ((BytesMessage) receive(session.createConsumer(queue))).readBytes(received);
    assertTrue(Arrays.equals(body, 0, body.length, received, 0, size));
  }

  @ParameterizedTest
  @ValueSource(strings = {"jms.useCompression=false", "jms.useCompression=true"})
  void aMessageThatIsTooLargeIsRefusedAndTheConnectionGoesOn(String option) throws Exception {
    configure("[limits]\nmessage_size = 100000\n");
    session = session(option);
    assertRefused(JMSException.class, "limit of 100000", () -> send(queue, "x".repeat(900_000)));
    send(queue, "small");
    expectQueued(queue, "small");
  }

  @Test
  void aBlobMessageIsRefused() throws Exception {
    var blob = ((ActiveMQSession) session).createBlobMessage(URI.create("file:/none").toURL());
    assertRefused(JMSException.class, "blob messages are not supported", () -> send(queue, blob));
  }

  @ParameterizedTest
  @ValueSource(ints = {9, 10, 11})
  void clientsOfOtherWireVersionsTalkToEachOther(int version) throws Exception {
    var old = session("wireFormat.version=" + version);
    send(old, queue, "up");
    expectQueued(queue, "up");
    send(queue, "down");
    expect(old.createConsumer(queue), "down");
  }

  @Test
  void heartBeatsKeepAnIdleConnectionOpen() throws Exception {
    session = session("wireFormat.maxInactivityDuration=600");
    assertNull(errors.poll(2500, MILLISECONDS));
    send(queue, "still open");
  }

  private static List<Object> headers(Message message) throws JMSException {
    return List.of(
        message.getJMSMessageID(),
        message.getJMSCorrelationID(),
        message.getJMSType(),
        message.getJMSReplyTo(),
        message.getJMSDestination(),
        message.getJMSDeliveryMode(),
        message.getJMSPriority(),
        message.getJMSTimestamp(),
        message.getJMSExpiration());
  }
}
