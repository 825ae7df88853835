package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Connection;
import jakarta.jms.Message;
import jakarta.jms.Session;
import jakarta.jms.TransactionRolledBackException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.activemq.ActiveMQMessageConsumer;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests the acknowledgement modes, prefetch, local transactions and the client's own redelivery. */
class AcknowledgementTest extends OpenWireTest {
  @ParameterizedTest
  @ValueSource(ints = {0, 1, 2, 3, ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE})
  void eachModeConsumesManyTimesItsPrefetch(int mode) throws Exception {
    send(session("jms.useAsyncSend=true"), queue, numbers(300));
    for (var option : List.of(NO_PREFETCH, "jms.prefetchPolicy.all=1", "jms.prefetchPolicy.all=20")) {
      var consuming = session(mode, option);
      var consumer = consuming.createConsumer(queue);
      var messages = new ArrayList<Message>();
      while (messages.size() < 100) {
        messages.add(receive(consumer));
      }
      for (var message : messages) {
        assertFalse(message.getJMSRedelivered());
        message.acknowledge();
      }
      if (consuming.getTransacted()) {
        consuming.commit();
      }
      consuming.close();
      roundTrip(connectionOf(messages.get(0)).createSession(false, Session.AUTO_ACKNOWLEDGE));
    }
    expectQueued(queue);
  }

  @Test
  void optimizedAcknowledgementsDoNotStall() throws Exception {
    send(session("jms.useAsyncSend=true"), queue, numbers(500));
    var connection = connect("jms.optimizeAcknowledge=true", "jms.prefetchPolicy.all=40");
    var consuming = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
    expect(consuming.createConsumer(queue), numbers(500));
    connection.close();
    expectQueued(queue);
  }

  @Test
  void onlyWhatTheProgramSawIsMarkedAsRedelivered() throws Exception {
    send(queue, "acknowledged", "seen", "prefetched");
    var connection = connect();
    var consumer = connection.createSession(false, Session.CLIENT_ACKNOWLEDGE).createConsumer(queue);
    expect(consumer, "acknowledged").acknowledge();
    expect(consumer, "seen");
    connection.close();
    consumer = session.createConsumer(queue);
    expectDelivery(consumer, "seen", 2);
    expectDelivery(consumer, "prefetched", 1);
  }

  @Test
  void anIndividualAcknowledgementLeavesTheOthers() throws Exception {
    send(queue, "a", "b", "c");
    var consumer = session(ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE).createConsumer(queue);
    expect(consumer, "a", "b").acknowledge();
    consumer.close();
    expectQueued(queue, "a", "c");
  }

  @Test
  void aClientThatOrdersItsBufferByPriorityLosesNothing() throws Exception {
    var connection = connect("jms.messagePrioritySupported=true");
    var consumer = connection.createSession(false, Session.CLIENT_ACKNOWLEDGE).createConsumer(queue);
    send(queue, "first");
    expect(consumer, "first");
    send(queue, "skipped");
    session.createProducer(queue).send(session.createTextMessage("urgent"), 2, 9, 0);
    while (((ActiveMQMessageConsumer) consumer).getMessageSize() < 2) {
      Thread.sleep(5);
    }
    expect(consumer, "urgent").acknowledge();
    connection.close();
    expectQueued(queue, "skipped");
  }

  @Test
  void withoutPrefetchTheBrokerEndsAReceive() throws Exception {
    var consumer = session(NO_PREFETCH).createConsumer(queue);
    assertNull(consumer.receiveNoWait());
    var start = System.nanoTime();
    assertNull(consumer.receive(200));
    assertTrue(System.nanoTime() - start >= 190_000_000);
    send(queue, "pulled", "left");
    assertEquals("pulled", textOf(consumer.receive()));
    expectQueued(queue, "left");
  }

  @Test
  void aTransactionTakesEffectAsAWhole() throws Exception {
    send(queue, "in");
    var out = new ActiveMQQueue("out");
    var transacted = session(Session.SESSION_TRANSACTED, QUICK_RETRIES);
    var consumer = transacted.createConsumer(queue);
    expectDelivery(consumer, "in", 1);
    send(transacted, out, "rolled back");
    transacted.rollback();
    expectDelivery(consumer, "in", 2);
    send(transacted, out, "committed");
    assertEquals(List.of(), browse(out));
    transacted.commit();
    crash();
    expectQueued(queue);
    expectQueued(out, "committed");
  }

  @Test
  void aRefusedSendFailsItsTransaction() throws Exception {
    configure("[limits]\nmessage_size = 10000\n");
    var transacted = session(Session.SESSION_TRANSACTED);
    send(transacted, queue, "small", "x".repeat(20_000));
    assertRefused(TransactionRolledBackException.class, "limit of 10000", transacted::commit);
    send(transacted, queue, "next");
    transacted.commit();
    expectQueued(queue, "next");
  }

  @Test
  void theClientsRedeliveryPolicyEndsInADeadLetter() throws Exception {
    send(queue, "poison", "good");
    var transacted = session(Session.SESSION_TRANSACTED, QUICK_RETRIES);
    var consumer = transacted.createConsumer(queue);
    for (int count = 1; count <= 7; count++) {
      expectDelivery(consumer, "poison", count);
      transacted.rollback();
    }
    expect(consumer, "good");
    transacted.commit();
    var letter = expect(session.createConsumer(deadLetters), "poison");
    assertTrue(letter.getStringProperty("dlqDeliveryFailureCause").contains("RedeliveryPolicy"));
    assertEquals(queue, ((ActiveMQMessage) letter).getOriginalDestination());
    expectQueued(queue);
  }

  @Test
  void aListenerThatThrowsEndsInADeadLetter() throws Exception {
    var attempts = new AtomicInteger();
    session(QUICK_RETRIES)
        .createConsumer(queue)
        .setMessageListener(
            message -> {
              attempts.incrementAndGet();
              throw new IllegalArgumentException("no");
            });
    send(queue, "poison");
    expect(session.createConsumer(deadLetters), "poison");
    assertEquals(7, attempts.get());
  }

  @Test
  void recoverDeliversAgain() throws Exception {
    send(queue, "a");
    var client = session(Session.CLIENT_ACKNOWLEDGE, QUICK_RETRIES);
    var consumer = client.createConsumer(queue);
    expect(consumer, "a");
    client.recover();
    expectDelivery(consumer, "a", 2).acknowledge();
    consumer.close();
    roundTrip(client);
    expectQueued(queue);
  }

  @Test
  void aProducerWindowIsFreedByAcceptedAndRefusedSends() throws Exception {
    configure("[limits]\nmessage_size = 10000\n");
    var windowed = session("jms.useAsyncSend=true", "jms.producerWindowSize=4096");
    send(windowed, queue, Collections.nCopies(3, "x".repeat(20_000)).toArray(String[]::new));
    assertTrue(next(errors).getMessage().contains("limit of 10000"));
    send(windowed, queue, numbers(200));
    expect(session.createConsumer(queue), numbers(200));
  }

  private static Connection connectionOf(Message message) {
    return ((ActiveMQMessage) message).getConnection();
  }
}
