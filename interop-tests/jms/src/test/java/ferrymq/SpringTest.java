package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.springframework.jms.connection.CachingConnectionFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.listener.DefaultMessageListenerContainer;
import org.springframework.jms.listener.SessionAwareMessageListener;

/** Tests Spring's {@code JmsTemplate} and listener container over Qpid JMS. */
class SpringTest extends JmsTest {
  /** A transacted listener container that counts the polls that find no message. */
  private final class Container extends DefaultMessageListenerContainer implements AutoCloseable {
    private final Semaphore emptyPolls = new Semaphore(0);

    Container(SessionAwareMessageListener<TextMessage> listener) {
      this(1, listener);
    }

    Container(int consumers, SessionAwareMessageListener<TextMessage> listener) {
      setConcurrentConsumers(consumers);
      setConnectionFactory(factory());
      setDestination(queue);
      setSessionTransacted(true);
      setReceiveTimeout(10);
      setMessageListener(listener);
      afterPropertiesSet();
      start();
    }

    @Override
    protected void noMessageReceived(Object invoker, Session session) {
      super.noMessageReceived(invoker, session);
      emptyPolls.release();
    }

    void awaitEmptyPolls(int count) throws InterruptedException {
      emptyPolls.drainPermits();
      assertTrue(emptyPolls.tryAcquire(count, TIMEOUT_MS, MILLISECONDS), "the container stopped polling");
    }

    @Override
    public void close() {
      shutdown();
    }
  }

  private JmsTemplate template() {
    var template = new JmsTemplate(factory());
    template.setReceiveTimeout(TIMEOUT_MS);
    return template;
  }

  @Test
  void theTemplateConvertsBodiesOverAConnectionForEachCall() {
    var template = template();
    var bodies = List.of("text", Map.of("tea", 3), new UUID(1, 2));
    bodies.forEach(body -> template.convertAndSend("orders", body));
    bodies.forEach(body -> assertEquals(body, template.receiveAndConvert("orders")));
    template.setReceiveTimeout(JmsTemplate.RECEIVE_TIMEOUT_NO_WAIT);
    assertNull(template.receive("orders"));
  }

  @Test
  void theTemplateSelectsOverCachedSessions() throws Exception {
    var caching = new CachingConnectionFactory(factory());
    try {
      var template = template();
      template.setConnectionFactory(caching);
      for (var n : List.of(1, 2, 3)) {
        var message = text("order " + n, "n", n);
        template.send("orders", session -> message);
      }
      assertEquals("order 2", template.receiveSelectedAndConvert("orders", "n = 2"));
      assertEquals("order 1", template.receiveAndConvert("orders"));
    } finally {
      caching.destroy();
    }
    expectQueued(queue, "order 3");
  }

  @Test
  void aListenerAnswersTheTemplatesRequest() throws Exception {
    try (var container =
        new Container(
            (request, own) -> send(own, request.getJMSReplyTo(), request.getText() + "!"))) {
      var reply = template().sendAndReceive("orders", own -> own.createTextMessage("ping"));
      assertEquals("ping!", reply.getBody(String.class));
      container.awaitEmptyPolls(1);
    }
    expectQueued(queue);
  }

  @Test
  void aFailingListenersMessageIsDeadLetteredAndItsSendsUndone() throws Exception {
    configure("[[policy]]\nqueues = 'orders'\nmax_failures = 3\nretry_delay = '10ms'");
    var invoices = session.createQueue("invoices");
    var attempts = new CopyOnWriteArrayList<Integer>();
    SessionAwareMessageListener<TextMessage> listener =
        (order, own) -> {
          send(own, invoices, order.getText());
          if (order.getText().equals("poison")) {
            attempts.add(order.getIntProperty("JMSXDeliveryCount"));
            throw new IllegalArgumentException("cannot be invoiced");
          }
        };
    send(queue, "a", "poison", "b");
    try (var container = new Container(listener)) {
      expectQueued(deadLetters, "poison");
      container.awaitEmptyPolls(2);
    }
    assertEquals(List.of(1, 2, 3), attempts);
    expectQueued(invoices, "a", "b");
    expectQueued(queue);
  }

  @Test
  void concurrentListenersThatSometimesFailKeepEachGroupInOrder() throws Exception {
    var groups = 8;
    var orders = 400;
    var invoices = session.createQueue("invoices");
    var failed = ConcurrentHashMap.<Integer>newKeySet();
    SessionAwareMessageListener<TextMessage> listener =
        (order, own) -> {
          send(own, invoices, order.getText());
          var number = Integer.parseInt(order.getText());
          if (number % 13 == 0 && failed.add(number)) {
            throw new IllegalArgumentException("not yet");
          }
        };
    try (var container = new Container(4, listener)) {
      for (int number = 0; number < orders; number++) {
        send(queue, text(Integer.toString(number), "JMSXGroupID", "g" + number % groups));
      }
      var consumer = session.createConsumer(invoices);
      var due = IntStream.range(0, groups).toArray();
      for (int i = 0; i < orders; i++) {
        var number = Integer.parseInt(receive(consumer).getBody(String.class));
        assertEquals(due[number % groups], number);
        due[number % groups] += groups;
      }
      container.awaitEmptyPolls(8);
      expectOnly(consumer);
    }
    expectQueued(queue);
  }

  @Test
  void anIdleTransactedListenerWritesNothing() throws Exception {
    var received = new LinkedBlockingQueue<String>();
    try (var container = new Container((order, own) -> received.add(order.getText()))) {
      container.awaitEmptyPolls(10);
      var before = broker.files();
      container.awaitEmptyPolls(50);
      assertEquals(before, broker.files());
      send(queue, "a");
      assertEquals("a", next(received));
      assertNotEquals(before, broker.files(), "real work does show in the files");
    }
  }
}
