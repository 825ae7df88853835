package ferrymq;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageEOFException;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import java.util.List;
import java.util.Random;
import java.util.UUID;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests that bodies, headers and properties arrive as they were sent. */
class MessageTest extends JmsTest {
  private static final List<Object> PROPERTY_VALUES =
      List.of(
          true,
          Byte.MIN_VALUE,
          Short.MIN_VALUE,
          Integer.MIN_VALUE,
          Long.MAX_VALUE,
          0.1f,
          Double.NaN,
          "",
          "é:\n😀");
  private static final byte[] OCTETS = {0, -1, 10, -128};

  enum Type {
    MESSAGE,
    TEXT,
    BYTES,
    MAP,
    STREAM,
    OBJECT
  }

  @ParameterizedTest
  @EnumSource
  void everyTypeKeepsItsBodyHeadersAndPropertiesLiveAndThroughACrash(Type type) throws Exception {
    var sent = create(type);
    sent.setJMSCorrelationID("order-7");
    sent.setJMSReplyTo(topic);
    sent.setJMSType("invoice");
    sent.setStringProperty("JMSXGroupID", "customer-1");
    sent.setIntProperty("JMSXGroupSeq", 3);
    sent.setStringProperty("nothing", null);
    for (int i = 0; i < PROPERTY_VALUES.size(); i++) {
      sent.setObjectProperty("p" + i, PROPERTY_VALUES.get(i));
    }
    session.createProducer(queue).send(sent, DeliveryMode.PERSISTENT, 7, 600_000);

    var unacknowledging = connect().createSession(Session.CLIENT_ACKNOWLEDGE);
    check(type, sent, receive(unacknowledging.createConsumer(queue)));
    crash();
    check(type, sent, receive(session.createConsumer(queue)));
  }

  private Message create(Type type) throws JMSException {
    return switch (type) {
      case MESSAGE -> session.createMessage();
      case TEXT -> session.createTextMessage("grüße\0😀");
      case OBJECT -> session.createObjectMessage(new UUID(1, 2));
      case BYTES -> {
        var message = session.createBytesMessage();
        message.writeBytes(OCTETS);
        yield message;
      }
      case MAP -> {
        var message = session.createMapMessage();
        for (int i = 0; i < PROPERTY_VALUES.size(); i++) {
          message.setObject("k" + i, PROPERTY_VALUES.get(i));
        }
        message.setChar("char", 'é');
        message.setBytes("octets", OCTETS);
        yield message;
      }
      case STREAM -> {
        var message = session.createStreamMessage();
        for (var value : PROPERTY_VALUES) {
          message.writeObject(value);
        }
        message.writeChar('é');
        message.writeBytes(OCTETS);
        yield message;
      }
    };
  }

  private void check(Type type, Message sent, Message received) throws JMSException {
    assertEquals(sent.getClass(), received.getClass());
    checkBody(type, received);
    assertEquals(sent.getJMSMessageID(), received.getJMSMessageID());
    assertEquals(sent.getJMSTimestamp(), received.getJMSTimestamp());
    assertEquals(sent.getJMSExpiration(), received.getJMSExpiration());
    assertEquals(sent.getJMSDeliveryTime(), received.getJMSDeliveryTime());
    assertEquals(DeliveryMode.PERSISTENT, received.getJMSDeliveryMode());
    assertEquals(7, received.getJMSPriority());
    assertEquals(queue, received.getJMSDestination());
    assertEquals(topic, received.getJMSReplyTo());
    assertEquals("order-7", received.getJMSCorrelationID());
    assertEquals("invoice", received.getJMSType());
    assertEquals("customer-1", received.getStringProperty("JMSXGroupID"));
    assertEquals(3, received.getIntProperty("JMSXGroupSeq"));
    assertTrue(received.propertyExists("nothing"));
    for (int i = 0; i < PROPERTY_VALUES.size(); i++) {
      assertEquals(PROPERTY_VALUES.get(i), received.getObjectProperty("p" + i));
    }
  }

  private static void checkBody(Type type, Message received) throws JMSException {
    switch (type) {
      case MESSAGE -> assertNull(received.getBody(Object.class));
      case TEXT -> assertEquals("grüße\0😀", received.getBody(String.class));
      case OBJECT -> assertEquals(new UUID(1, 2), received.getBody(UUID.class));
      case BYTES -> assertArrayEquals(OCTETS, received.getBody(byte[].class));
      case MAP -> {
        var map = (MapMessage) received;
        for (int i = 0; i < PROPERTY_VALUES.size(); i++) {
          assertEquals(PROPERTY_VALUES.get(i), map.getObject("k" + i));
        }
        assertEquals('é', map.getChar("char"));
        assertArrayEquals(OCTETS, map.getBytes("octets"));
      }
      case STREAM -> {
        var stream = (StreamMessage) received;
        for (var value : PROPERTY_VALUES) {
          assertEquals(value, stream.readObject());
        }
        assertEquals('é', stream.readChar());
        assertArrayEquals(OCTETS, (byte[]) stream.readObject());
        assertThrows(MessageEOFException.class, stream::readObject);
      }
    }
  }

  @Test
  void emptyBodiesKeepTheirTypes() throws Exception {
    Message[] sent = {
      session.createTextMessage(),
      session.createBytesMessage(),
      session.createMapMessage(),
      session.createStreamMessage(),
      session.createObjectMessage()
    };
    send(queue, sent);
    var consumer = session.createConsumer(queue);
    for (var message : sent) {
      assertEquals(message.getClass(), receive(consumer).getClass());
    }
  }

  @Test
  void aBodyOfManyFramesArrivesWhole() throws Exception {
    var octets = new byte[5 << 20];
    new Random(1).nextBytes(octets);
    var message = session.createBytesMessage();
    message.writeBytes(octets);
    send(queue, message);
    assertArrayEquals(octets, receive(session.createConsumer(queue)).getBody(byte[].class));
  }

  @ParameterizedTest
  @ValueSource(strings = {"DEFAULT", "UUID", "UUID_STRING", "PREFIXED_UUID_STRING"})
  void aSelectorSeesIdsAsTheClientShowsThem(String idType) throws Exception {
    var sender = connect("jms.messageIDPolicy.messageIDType=" + idType).createSession();
    var wanted = sender.createTextMessage("wanted");
    wanted.setJMSCorrelationIDAsBytes(OCTETS);
    send(sender, queue, "other");
    sender.createProducer(queue).send(wanted);
    var selector =
        "JMSMessageID = '%s' AND JMSCorrelationID = '%s'"
            .formatted(wanted.getJMSMessageID(), wanted.getJMSCorrelationID());
    var received = receive(session.createConsumer(queue, selector));
    assertEquals(wanted.getJMSMessageID(), received.getJMSMessageID());
    assertArrayEquals(OCTETS, received.getJMSCorrelationIDAsBytes());
  }

  @Test
  void onlyPersistentMessagesSurviveACrash() throws Exception {
    var producer = session.createProducer(queue);
    producer.send(session.createTextMessage("fleeting"), DeliveryMode.NON_PERSISTENT, 4, 0);
    producer.send(session.createTextMessage("kept"));
    crash();
    expectQueued(queue, "kept");
  }
}
