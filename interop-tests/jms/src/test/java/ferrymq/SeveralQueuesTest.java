package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.HashMap;
import java.util.Map;
import org.junit.jupiter.api.Test;

/** Tests consumers of a queue wildcard and of a list of queues. */
class SeveralQueuesTest extends JmsTest {
  @Test
  void aWildcardCoversExistingAndLaterQueuesAndEachMessageNamesItsQueue() throws Exception {
    var early = session.createQueue("orders.eu");
    var late = session.createQueue("orders.us.west");
    var other = session.createQueue("invoices.eu");
    send(early, "early");
    var consumer = session.createConsumer(session.createQueue("orders.>"));
    send(late, "late");
    send(other, "other");
    var origins = new HashMap<String, Object>();
    for (var count = 0; count < 2; count++) {
      var message = receive(consumer);
      origins.put(message.getBody(String.class), message.getJMSDestination());
    }
    assertEquals(Map.of("early", early, "late", late), origins);
    expectOnly(consumer);
    expectQueued(other, "other");
  }

  @Test
  void aRollbackReturnsTheMessagesOfAListToTheirOwnQueues() throws Exception {
    var invoices = session.createQueue("invoices");
    var transacted = connect().createSession(true, 0);
    var consumer = transacted.createConsumer(transacted.createQueue("orders,invoices"));
    send(queue, "a");
    expect(consumer, "a");
    transacted.commit();
    send(invoices, "b");
    expect(consumer, "b");
    send(queue, "c");
    expect(consumer, "c");
    transacted.rollback();
    transacted.close();
    expectQueued(invoices, "b");
    expectQueued(queue, "c");
  }

  @Test
  void aWildcardConsumersPriorityHoldsInEachQueue() throws Exception {
    var low = session.createConsumer(queue);
    var high = session.createConsumer(session.createQueue("*?consumer.priority=5"));
    expectOnly(high);
    for (var text : numbers(3)) {
      send(queue, text);
      expectOnly(high, text);
    }
    high.close();
    send(queue, "last");
    expectOnly(low, "last");
  }
}
