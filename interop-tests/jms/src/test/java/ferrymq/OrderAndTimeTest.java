package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.DeliveryMode;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Session;
import java.util.List;
import java.util.Set;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests priorities, expiry, delivery delays and message groups. */
class OrderAndTimeTest extends JmsTest {
  private static final String GROUP = "JMSXGroupID";

  @Test
  void higherPrioritiesComeFirstAndEqualOnesInOrder() throws Exception {
    var producer = session.createProducer(queue);
    for (var text : List.of("4a", "0", "9a", "4b", "5", "9b")) {
      producer.send(
          session.createTextMessage(text), DeliveryMode.PERSISTENT, text.charAt(0) - '0', 0);
    }
    expectQueued(queue, "9a", "9b", "5", "4a", "4b", "0");
  }

  @Test
  void anExpiredMessageIsNotDelivered() throws Exception {
    var producer = session.createProducer(queue);
    producer.send(session.createTextMessage("stale"), DeliveryMode.PERSISTENT, 4, 50);
    producer.send(session.createTextMessage("fresh"), DeliveryMode.PERSISTENT, 4, 600_000);
    Thread.sleep(100);
    // Local expiry is turned off, or the client would drop the expired message itself.
    var withoutLocalExpiry = connect("jms.localMessageExpiry=false").createSession();
    expectOnly(withoutLocalExpiry.createConsumer(queue), "fresh");
  }

  @Test
  void anExpiredMessageGoesToTheExpiryQueueAndExpiresNoMore() throws Exception {
    configure("[[policy]]\nqueues = 'orders'\nexpiry_queue = 'expired'");
    session
        .createProducer(queue)
        .send(session.createTextMessage("a"), DeliveryMode.PERSISTENT, 4, 50);
    var expired = receive(session.createConsumer(session.createQueue("expired")));
    assertEquals("a", expired.getBody(String.class));
    assertEquals(0, expired.getJMSExpiration());
    expectQueued(queue);
  }

  @Test
  void aScheduleSendsNewMessagesThatCanBeForwarded() throws Exception {
    var scheduled = session.createTextMessage("tick");
    scheduled.setLongProperty("AMQ_SCHEDULED_DELAY", 50);
    scheduled.setLongProperty("AMQ_SCHEDULED_PERIOD", 50);
    scheduled.setIntProperty("AMQ_SCHEDULED_REPEAT", 1);
    session.createProducer(queue).send(scheduled, DeliveryMode.PERSISTENT, 7, 600_000);

    var consumer = session.createConsumer(queue);
    var first = receive(consumer);
    var second = receive(consumer);
    var ids =
        List.of(scheduled.getJMSMessageID(), first.getJMSMessageID(), second.getJMSMessageID());
    assertEquals(3, Set.copyOf(ids).size());
    assertEquals(
        first.getStringProperty("scheduledJobId"), second.getStringProperty("scheduledJobId"));
    assertEquals(7, second.getJMSPriority());
    assertTrue(second.getJMSTimestamp() >= scheduled.getJMSTimestamp() + 100);
    assertTrue(second.getJMSExpiration() >= scheduled.getJMSExpiration() + 100);

    var forwarded = session.createQueue("forwarded");
    send(forwarded, second);
    expectQueued(forwarded, "tick");
  }

  private void sendDelayed(Destination to, String text, long delayMs) throws JMSException {
    var producer = session.createProducer(to);
    producer.setDeliveryDelay(delayMs);
    producer.send(session.createTextMessage(text));
  }

  private static void expectNotEarly(MessageConsumer consumer, String text) throws JMSException {
    var message = expectDelivery(consumer, text, 1);
    assertTrue(message.getJMSDeliveryTime() > message.getJMSTimestamp(), "the message has no delay");
    assertTrue(System.currentTimeMillis() >= message.getJMSDeliveryTime(), "the message arrived before its delivery time");
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void aDelayedMessageWaitsAndHoldsNothingBack(boolean onTopic) throws Exception {
    Destination destination = onTopic ? topic : queue;
    var consumer = session.createConsumer(destination);
    sendDelayed(destination, "much later", 600_000);
    send(destination, "now");
    sendDelayed(destination, "soon", 300);
    expect(consumer, "now");
    expectNotEarly(consumer, "soon");
    expectOnly(consumer);
  }

  @Test
  void aDelaySurvivesACrash() throws Exception {
    sendDelayed(queue, "much later", 600_000);
    sendDelayed(queue, "soon", 500);
    crash();
    var consumer = session.createConsumer(queue);
    var message = receive(consumer);
    assertEquals("soon", message.getBody(String.class));
    assertTrue(System.currentTimeMillis() >= message.getJMSDeliveryTime(), "the message arrived before its delivery time");
    expectOnly(consumer);
  }

  @Test
  void eachGroupGoesToOneConsumerInOrder() throws Exception {
    var first = session.createConsumer(queue);
    var second = session.createConsumer(queue);
    for (var text : List.of("a1", "b1", "b2", "a2", "a3", "b3")) {
      send(queue, text(text, GROUP, text.substring(0, 1)));
    }
    assertEquals(
        Set.of(List.of("a1", "a2", "a3"), List.of("b1", "b2", "b3")),
        Set.of(drain(first), drain(second)));
  }

  @Test
  void aGroupIsHandedOverInOrder() throws Exception {
    var first = connect().createSession().createConsumer(queue);
    send(queue, text("1", GROUP, "g"), text("2", GROUP, "g"));
    expect(first, "1");
    var second = session.createConsumer(queue);
    send(queue, text("3", GROUP, "g"));
    expectOnly(second);
    first.close();
    expectOnly(second, "2", "3");
  }

  @Test
  void aRetryHoldsBackItsOwnGroupAndNothingElse() throws Exception {
    configure("[[policy]]\nqueues = 'orders'\nretry_delay = '10m'\nmax_retry_delay = '10m'");
    send(queue, text("a1", GROUP, "a"), text("a2", GROUP, "a"), text("b1", GROUP, "b"));
    var transacted = connect(NO_PREFETCH).createSession(Session.SESSION_TRANSACTED);
    var consumer = transacted.createConsumer(queue);
    for (int count = 1; count <= 2; count++) {
      expectDelivery(consumer, "a1", count);
      transacted.rollback();
    }
    expectOnly(consumer, "b1");
  }
}
