package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageListener;
import jakarta.jms.QueueBrowser;
import java.util.ArrayList;
import java.util.Enumeration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.atomic.AtomicBoolean;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests consumers, listeners and browsers on a queue. */
class QueueTest extends JmsTest {
  @ParameterizedTest
  @ValueSource(ints = {0, 1, 1000})
  void receiveNoWaitReturnsExactlyTheQueuedMessages(int prefetch) throws Exception {
    var consumer =
        connect("jms.prefetchPolicy.all=" + prefetch).createSession().createConsumer(queue);
    assertNull(consumer.receiveNoWait());
    assertNull(consumer.receive(20));
    send(queue, "a", "b", "c");
    assertEquals(List.of("a", "b", "c"), drain(consumer));
  }

  @Test
  void aConsumerWithoutPrefetchHoldsNothingBack() throws Exception {
    var first = connect(NO_PREFETCH).createSession().createConsumer(queue);
    var second = connect(NO_PREFETCH).createSession().createConsumer(queue);
    send(queue, "a", "b", "c", "d");
    expect(second, "a", "b");
    expect(first, "c");
    expectOnly(second, "d");
  }

  @Test
  void consumersWithCreditReceiveRoundRobin() throws Exception {
    var first = session.createConsumer(queue);
    var second = session.createConsumer(queue);
    send(queue, numbers(6));
    assertEquals(
        Set.of(List.of("0", "2", "4"), List.of("1", "3", "5")),
        Set.of(drain(first), drain(second)));
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 10, 1000})
  void aListenerGetsEverythingInOrder(int prefetch) throws Exception {
    var received = new LinkedBlockingQueue<Message>();
    var listening = connect("jms.prefetchPolicy.all=" + prefetch).createSession();
    listening.createConsumer(queue).setMessageListener(received::add);
    var texts = numbers(1500);
    send(connect("jms.forceAsyncSend=true").createSession(), queue, texts);
    for (var text : texts) {
      assertEquals(text, next(received).getBody(String.class));
    }
  }

  @Test
  void aListenerThatThrowsGetsTheMessageAgain() throws Exception {
    var received = new LinkedBlockingQueue<Message>();
    var failed = new AtomicBoolean();
    MessageListener failingOnce =
        message -> {
          if (!failed.getAndSet(true)) {
            throw new IllegalArgumentException("not yet");
          }
          received.add(message);
        };
    connect().createSession().createConsumer(queue).setMessageListener(failingOnce);
    send(queue, "a");
    assertEquals("a", next(received).getBody(String.class));
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 7, 1000})
  void aBrowserSeesEverythingAndTakesNothing(int prefetch) throws Exception {
    var browsing = connect("jms.prefetchPolicy.all=" + prefetch).createSession();
    var browser = browsing.createBrowser(queue);
    assertEquals(List.of(), browse(browser));
    send(queue, numbers(30));
    assertEquals(List.of(numbers(30)), browse(browser));
    assertEquals(List.of(numbers(30)), browse(browser));
    var consumer = session.createConsumer(queue);
    for (var text : numbers(30)) {
      expectDelivery(consumer, text, 1);
    }
  }

  @Test
  void aBrowserTakesASelector() throws Exception {
    send(queue, text("a", "n", 1), text("b", "n", 2), text("c", "n", 3));
    assertEquals(List.of("a", "c"), browse(session.createBrowser(queue, "n <> 2")));
  }

  private static List<String> browse(QueueBrowser browser) throws JMSException {
    var texts = new ArrayList<String>();
    for (Enumeration<?> messages = browser.getEnumeration(); messages.hasMoreElements(); ) {
      texts.add(((Message) messages.nextElement()).getBody(String.class));
    }
    return texts;
  }

  @Test
  void aSelectorLeavesTheOtherMessagesInOrder() throws Exception {
    send(queue, text("a", "n", 1), text("b", "n", 2L), text("c", "n", "2"), text("d", "n", 2.0));
    var selective = session.createConsumer(queue, "n = 2");
    expectOnly(selective, "b", "d");
    send(queue, text("e", "m", 2), text("f", "n", (byte) 2));
    expectOnly(selective, "f");
    expectQueued(queue, "a", "c", "e");
  }

  @Test
  void aRepeatedDuplicateIdIsStoredOnceEvenAcrossACrash() throws Exception {
    send(queue, text("first", "_AMQ_DUPL_ID", "x"), text("again", "_AMQ_DUPL_ID", "x"));
    crash();
    send(queue, text("and again", "_AMQ_DUPL_ID", "x"), text("other", "_AMQ_DUPL_ID", "y"));
    expectQueued(queue, "first", "other");
  }

  @Test
  void aLastValueReplacesTheWaitingOne() throws Exception {
    send(queue, text("old", "_AMQ_LVQ_NAME", "x"), text("new", "_AMQ_LVQ_NAME", "x"));
    send(queue, text("other", "_AMQ_LVQ_NAME", "y"));
    expectQueued(queue, "new", "other");
  }

  @Test
  void aDeadLetterHasItsReasonAndOriginAsProperties() throws Exception {
    configure("[[policy]]\nqueues = 'orders'\nmax_failures = 1");
    send(queue, text("a", "n", 7));
    var transacted = connect().createSession(true, 0);
    expect(transacted.createConsumer(queue), "a");
    transacted.rollback();
    var selector = "\"dead-letter-reason\" LIKE '%failed%' AND _AMQ_ORIG_ADDRESS = 'orders'";
    var dead = receive(session.createConsumer(deadLetters, selector));
    assertEquals("/queue/orders", dead.getStringProperty("originalDestination"));
    assertTrue(dead.getStringProperty("deadLetterReason").startsWith("delivery failed"));
    assertEquals(7, dead.getIntProperty("n"));
  }

  @Test
  void aSelectorInTheAddressAppliesWithTheConsumersOwn() throws Exception {
    send(queue, text("1", "n", 1), text("2", "n", 2), text("3", "n", 3));
    var address = session.createQueue("orders?consumer.selector=n%3E1&consumer.prefetchSize=10");
    expectOnly(session.createConsumer(address, "n < 3"), "2");
  }

  @Test
  void aWildcardConsumerSeesTheQueueOfEachMessage() throws Exception {
    var consumer = session.createConsumer(session.createQueue("orders.*?consumer.selector=n%3D1"));
    for (var name : List.of("orders.eu", "orders.us")) {
      send(session.createQueue(name), text("skipped", "n", 0), text(name, "n", 1));
      assertEquals(session.createQueue(name), receive(consumer).getJMSDestination());
    }
    expectOnly(consumer);
  }

  @Test
  void anExclusiveConsumerGetsEverythingUntilItLeaves() throws Exception {
    var exclusive = session.createQueue("orders?consumer.exclusive=true");
    var first = session.createConsumer(exclusive);
    var second = session.createConsumer(exclusive);
    send(queue, "a", "b", "c");
    expectOnly(second);
    expect(first, "a", "b");
    first.close();
    expectOnly(second, "c");
  }
}
