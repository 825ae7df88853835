package ferrymq;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.InvalidClientIDException;
import jakarta.jms.InvalidDestinationException;
import jakarta.jms.InvalidSelectorException;
import jakarta.jms.JMSException;
import jakarta.jms.JMSSecurityException;
import jakarta.jms.ResourceAllocationException;
import jakarta.jms.Session;
import jakarta.jms.TransactionRolledBackException;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.qpid.jms.JmsTemporaryQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests that each refusal raises the right JMS exception and leaves the connection usable. */
class RefusalTest extends JmsTest {
  private static final String ROOM_FOR_TWO = "[[policy]]\nqueues = 'orders'\nmax_messages = 2";

  private void assertSessionWorks() throws JMSException {
    var probe = session.createQueue("probe");
    send(probe, "a");
    expectQueued(probe, "a");
  }

  private static void assertMentions(String expected, JMSException refusal) {
    assertTrue(refusal.getMessage().contains(expected), refusal.getMessage());
  }

  private void assertNamesLimit(String limit, JMSException refusal) throws Exception {
    assertMentions(limit, refusal);
    assertSessionWorks();
    assertTrue(broker.log().contains(limit), "the log does not name " + limit);
  }

  @Test
  void aClientIdIsRefusedUntilItsHolderLeaves() throws Exception {
    try (var holder = connect("jms.clientID=c");
        var rival = factory().createConnection()) {
      assertThrows(InvalidClientIDException.class, () -> rival.setClientID("c"));
      send(holder.createSession(), queue, "a");
    }
    expectOnly(client("c").createConsumer(queue), "a");
  }

  @Test
  void anUnknownSubscriptionIsAnInvalidDestination() throws Exception {
    var client = client("c");
    assertThrows(InvalidDestinationException.class, () -> client.unsubscribe("s"));
    assertThrows(InvalidDestinationException.class, () -> session.unsubscribe("s"));
    assertSessionWorks();
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void aTemporaryQueueThatIsGoneIsAnInvalidDestination(boolean deleted) throws Exception {
    var owner = connect();
    var temporary = owner.createSession().createTemporaryQueue();
    // The test sends to a copy, so that the client does not know of the deletion and has to ask the
    // broker.
    var copy = new JmsTemporaryQueue(temporary.getQueueName());
    if (deleted) {
      temporary.delete();
    } else {
      owner.close();
    }
    var anonymous = session.createProducer(null);
    var message = session.createMessage();
    assertThrows(InvalidDestinationException.class, () -> anonymous.send(copy, message));
    assertThrows(InvalidDestinationException.class, () -> send(copy, message));
    anonymous.send(queue, session.createTextMessage("a"));
    expectQueued(queue, "a");
  }

  @Test
  void aDurableSubscriberOnATemporaryTopicIsAnInvalidDestination() throws Exception {
    session = client("c");
    var temporary = session.createTemporaryTopic();
    assertThrows(
        InvalidDestinationException.class, () -> session.createDurableSubscriber(temporary, "s"));
    assertThrows(
        InvalidDestinationException.class,
        () -> session.createSharedDurableConsumer(temporary, "s"));
    assertSessionWorks();
  }

  @Test
  void anAddressOptionThatCannotBeHonouredIsAnInvalidDestination() throws Exception {
    var address = session.createQueue("orders?non-destructive=true");
    assertMentions(
        "non-destructive",
        assertThrows(InvalidDestinationException.class, () -> session.createConsumer(address)));
  }

  @Test
  void anotherConnectionsTemporaryQueueIsForbidden() throws Exception {
    var name = connect().createSession().createTemporaryQueue().getQueueName();
    assertThrows(
        JMSSecurityException.class, () -> session.createConsumer(session.createQueue(name)));
    assertSessionWorks();
  }

  /** Qpid JMS raises InvalidSelectorException only from its own check, never from an AMQP error. */
  @Test
  void aBadSelectorIsRefusedWithItsPosition() throws Exception {
    assertThrows(InvalidSelectorException.class, () -> session.createConsumer(queue, "n = = 1"));
    session = connect("jms.validateSelector=false").createSession();
    assertMentions(
        "position 5",
        assertThrows(JMSException.class, () -> session.createConsumer(queue, "n = = 1")));
    assertSessionWorks();
  }

  @Test
  void aSelectorPastItsLimitIsAResourceAllocationFailure() throws Exception {
    var selector = "s = '" + "x".repeat(64 << 10) + "'";
    assertNamesLimit(
        "selector_size",
        assertThrows(
            ResourceAllocationException.class, () -> session.createConsumer(queue, selector)));
  }

  @Test
  void aFullQueueIsAResourceAllocationFailureAndDropsNothing() throws Exception {
    configure(ROOM_FOR_TWO);
    send(queue, "a", "b");
    assertThrows(ResourceAllocationException.class, () -> send(queue, "c"));
    expectQueued(queue, "a", "b");
    send(queue, "d");
    expectQueued(queue, "d");
  }

  @Test
  void aRefusedSendRollsBackItsWholeTransaction() throws Exception {
    configure(ROOM_FOR_TWO);
    var invoices = session.createQueue("invoices");
    var transacted = connect().createSession(Session.SESSION_TRANSACTED);
    send(transacted, invoices, "undone");
    send(transacted, queue, "a", "b", "c");
    assertThrows(TransactionRolledBackException.class, transacted::commit);
    send(transacted, queue, "d");
    transacted.commit();
    expectQueued(invoices);
    expectQueued(queue, "d");
  }

  @Test
  void anOversizedMessageIsRefusedAndNamesTheLimit() throws Exception {
    configure("[limits]\nmessage_size = '64 KiB'");
    assertNamesLimit(
        "message_size", assertThrows(JMSException.class, () -> send(queue, "x".repeat(100_000))));
    expectQueued(queue);
  }

  @Test
  void anOversizedMessageRollsBackItsTransaction() throws Exception {
    configure("[limits]\nmessage_size = '64 KiB'");
    var transacted = connect().createSession(Session.SESSION_TRANSACTED);
    send(transacted, queue, "undone");
    transacted.createProducer(queue).send(transacted.createTextMessage("x".repeat(100_000)));
    assertThrows(TransactionRolledBackException.class, transacted::commit);
    expectQueued(queue);
  }

  @Test
  void aStoppingBrokerTellsTheExceptionListener() throws Exception {
    var failures = new LinkedBlockingQueue<JMSException>();
    connect().setExceptionListener(failures::add);
    broker.stop();
    assertMentions("amqp:connection:forced", next(failures));
  }
}
