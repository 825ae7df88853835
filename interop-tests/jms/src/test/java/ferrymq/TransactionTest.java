package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.JMSException;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import org.apache.qpid.jms.JmsQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests transacted sessions. */
class TransactionTest extends JmsTest {
  private final Queue invoices = new JmsQueue("invoices");

  private Session transacted(String... options) throws JMSException {
    return connect(options).createSession(Session.SESSION_TRANSACTED);
  }

  /** Consumes the order, and sends an invoice and a price, without committing. */
  private Session work(Session transacted) throws JMSException {
    expect(transacted.createConsumer(queue), "order");
    send(transacted, invoices, "invoice");
    send(transacted, topic, "price");
    return transacted;
  }

  @Test
  void sendsToManyDestinationsAppearOnCommit() throws Exception {
    send(queue, "order");
    var subscriber = session.createConsumer(topic);
    var transacted = work(transacted());
    expectQueued(invoices);
    expectOnly(subscriber);
    transacted.commit();
    transacted.close();
    expectQueued(invoices, "invoice");
    expectOnly(subscriber, "price");
    expectQueued(queue);
  }

  /** Qpid JMS releases its prefetch at every rollback, which must not delay those messages. */
  @Test
  void rollbacksKeepThePrefetchedMessagesInOrder() throws Exception {
    send(queue, numbers(12));
    var transacted = transacted();
    var consumer = transacted.createConsumer(queue);
    for (String number : numbers(12)) {
      expect(consumer, number);
      transacted.rollback();
      expect(consumer, number);
      transacted.commit();
    }
  }

  @Test
  void rolledBackSendsNeverAppear() throws Exception {
    var transacted = transacted();
    send(transacted, queue, "undone");
    transacted.rollback();
    send(transacted, queue, "done");
    transacted.commit();
    expectQueued(queue, "done");
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 1, 1000})
  void rollbackRestoresTheOrderAndCountsOnlyWhatWasReceived(int prefetch) throws Exception {
    send(queue, "a", "b", "c", "d");
    var transacted = transacted("jms.prefetchPolicy.all=" + prefetch);
    var consumer = transacted.createConsumer(queue);
    expect(consumer, "a", "b");
    transacted.rollback();
    expectDelivery(consumer, "a", 2);
    expectDelivery(consumer, "b", 2);
    expectDelivery(consumer, "c", 1);
    expectDelivery(consumer, "d", 1);
    transacted.commit();
    transacted.close();
    expectQueued(queue);
  }

  @Test
  void aSubscriberGetsWhatItRolledBackAgain() throws Exception {
    var transacted = transacted();
    var subscriber = transacted.createConsumer(topic);
    var bystander = session.createConsumer(topic);
    send(topic, "a", "b");
    expect(subscriber, "a");
    transacted.rollback();
    expectDelivery(subscriber, "a", 2);
    expectDelivery(subscriber, "b", 1);
    expectOnly(bystander, "a", "b");
  }

  @Test
  void aCommitCoversAConsumerThatWasClosed() throws Exception {
    send(queue, "a", "b");
    try (var transacted = transacted()) {
      try (var consumer = transacted.createConsumer(queue)) {
        expect(consumer, "a");
      }
      transacted.commit();
    }
    expectQueued(queue, "b");
  }

  @Test
  void sessionsOfOneConnectionCommitSeparately() throws Exception {
    var connection = connect();
    var first = connection.createSession(Session.SESSION_TRANSACTED);
    var second = connection.createSession(Session.SESSION_TRANSACTED);
    send(first, queue, "first");
    send(second, queue, "second");
    second.commit();
    first.rollback();
    expectQueued(queue, "second");
  }

  @Test
  void aTransactionMayBeLargerThanAnyCredit() throws Exception {
    var texts = numbers(5000);
    try (var transacted = transacted()) {
      send(transacted, queue, texts);
      transacted.commit();
      expectOnly(transacted.createConsumer(queue), texts);
      transacted.commit();
    }
    expectQueued(queue);
  }

  @Test
  void closingTheSessionRollsBack() throws Exception {
    send(queue, "order");
    work(transacted()).close();
    expectDelivery(session.createConsumer(queue), "order", 2);
    expectQueued(invoices);
  }

  @Test
  void losingTheConnectionRollsBack() throws Exception {
    send(queue, "order");
    var proxy = new FaultProxy(broker);
    work(connect(proxy.port()).createSession(Session.SESSION_TRANSACTED));
    proxy.cut();
    expectDelivery(session.createConsumer(queue), "order", 2);
    expectQueued(invoices);
  }

  @Test
  void aCrashAfterTheCommitKeepsTheWholeTransaction() throws Exception {
    client("c").createDurableConsumer(topic, "s");
    send(queue, "order");
    work(transacted()).commit();
    crash();
    expectQueued(queue);
    expectQueued(invoices, "invoice");
    expectOnly(client("c").createDurableConsumer(topic, "s"), "price");
  }

  @Test
  void aCrashBeforeTheCommitDiscardsTheWholeTransaction() throws Exception {
    client("c").createDurableConsumer(topic, "s");
    send(queue, "order");
    work(transacted());
    crash();
    expectQueued(queue, "order");
    expectQueued(invoices);
    expectOnly(client("c").createDurableConsumer(topic, "s"));
  }

  @Test
  void theTenthRollbackDeadLetters() throws Exception {
    configure("[[policy]]\nqueues = 'orders'\nretry_delay = '1ms'\nmax_retry_delay = '5ms'");
    send(queue, text("poison", "attempt", 1));
    var transacted = transacted();
    var consumer = transacted.createConsumer(queue);
    for (int count = 1; count <= 10; count++) {
      expectDelivery(consumer, "poison", count);
      transacted.rollback();
    }
    var dead = receive(session.createConsumer(deadLetters));
    assertEquals("poison", dead.getBody(String.class));
    assertEquals(1, dead.getObjectProperty("attempt"));
    expectOnly(consumer);
  }
}
