package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.Session;
import jakarta.jms.TransactionRolledBackException;
import java.nio.file.Files;
import java.util.HashSet;
import java.util.List;
import java.util.concurrent.FutureTask;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests the failover and fanout transports. */
class FailoverTest extends OpenWireTest {
  @Test
  void aProgramWorksThroughCrashesWithoutLossOrUnmarkedDuplicates() throws Exception {
    var received = new LinkedBlockingQueue<Message>();
    failover(Session.AUTO_ACKNOWLEDGE).createConsumer(queue).setMessageListener(received::add);
    var sending = failover(Session.AUTO_ACKNOWLEDGE);
    var sender = new FutureTask<>(() -> {
      send(sending, queue, numbers(900));
      return null;
    });
    new Thread(sender).start();

    var seen = new HashSet<String>();
    while (seen.size() < 900) {
      var message = next(received);
      var isNew = seen.add(textOf(message));
      assertTrue(isNew || message.getJMSRedelivered(), "an unmarked duplicate");
      if (isNew && seen.size() % 200 == 0) {
        broker.crashAndRestartOnItsPort();
      }
    }
    sender.get();
    assertNull(errors.stream().filter(error -> error.getCause() == null).findAny().orElse(null));
  }

  @Test
  void aSendWhoseResponseWasLostIsStoredOnceAlsoAcrossACrash() throws Exception {
    var proxy = new FaultProxy(broker);
    var sending = behind(proxy).createSession(false, Session.AUTO_ACKNOWLEDGE);
    var producer = sending.createProducer(queue);
    proxy.dropResponses();
    var sender = new FutureTask<>(() -> {
      producer.send(sending.createTextMessage("once"));
      return null;
    });
    new Thread(sender).start();
    while (browse(queue).isEmpty()) {
      Thread.sleep(5);
    }
    crash();
    sender.get();
    producer.send(sending.createTextMessage("next"));
    expectQueued(queue, "once", "next");
  }

  @Test
  void aClientTakesItsConnectionOverWhileTheOldSocketLooksAlive() throws Exception {
    var proxy = new FaultProxy(broker);
    var owner = behind(proxy, "jms.clientID=app").createSession(false, Session.AUTO_ACKNOWLEDGE);
    var subscriber = owner.createDurableSubscriber(topic, "audit");
    var temporary = owner.createTemporaryQueue();
    var replies = owner.createConsumer(temporary);
    proxy.cutClientOnly();
    send(topic, "published");
    expect(subscriber, "published");
    send(owner, temporary, "reply");
    expect(replies, "reply");
  }

  @Test
  void aTransactionThatSpansAFailoverTakesEffectOnce() throws Exception {
    send(queue, "in");
    var out = new ActiveMQQueue("out");
    var transacted = failover(Session.SESSION_TRANSACTED);
    var consumer = transacted.createConsumer(queue);
    expect(consumer, "in");
    send(transacted, out, "result");
    crash();
    try {
      transacted.commit();
    } catch (TransactionRolledBackException allowed) {
      expect(consumer, "in");
      send(transacted, out, "result");
      transacted.commit();
    }
    consumer.close();
    roundTrip(transacted);
    expectQueued(queue);
    expectQueued(out, "result");
  }

  @Test
  void aMessageThatTheClientWronglyTakesForADuplicateStillArrives() throws Exception {
    var subscriber = failover(Session.AUTO_ACKNOWLEDGE).createConsumer(new ActiveMQTopic("news.*"));
    var sent = session.createTextMessage("twice");
    send(new ActiveMQTopic("news.a,news.b"), sent);
    for (int copy = 0; copy < 2; copy++) {
      assertEquals(sent.getJMSMessageID(), expect(subscriber, "twice").getJMSMessageID());
    }
  }

  @Test
  void aMessageThatWasReceivedButNotAcknowledgedSurvivesAFailover() throws Exception {
    send(queue, "unacknowledged");
    var consumer = failover(ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE).createConsumer(queue);
    var id = expect(consumer, "unacknowledged").getJMSMessageID();
    crash();
    var again = expect(consumer, "unacknowledged");
    assertEquals(List.of(id, true), List.of(again.getJMSMessageID(), again.getJMSRedelivered()));
  }

  @ParameterizedTest
  @ValueSource(ints = {Session.SESSION_TRANSACTED, ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE})
  void aPullGoesOnWhenTheClientHidesARepeat(int mode) throws Exception {
    send(queue, numbers(3));
    var consumer = failover(mode).createConsumer(new ActiveMQQueue("orders?consumer.prefetchSize=0"));
    expect(consumer, "0", "1");
    crash();
    for (Message next; !textOf(next = receive(consumer)).equals("2"); ) {
      assertTrue(next.getJMSRedelivered());
    }
  }

  @Test
  void aRetroactiveConsumerDoesNotSeeTheRetainedMessagesAgain() throws Exception {
    configure("[[policy]]\ntopics = \"prices\"\nretain_messages = 10\n");
    send(topic, "retained");
    var retroactive = new ActiveMQTopic("prices?consumer.retroactive=true");
    var consumer = failover(Session.AUTO_ACKNOWLEDGE).createConsumer(retroactive);
    expect(consumer, "retained");
    crash();
    send(topic, "new");
    expect(consumer, "new");
    assertNull(consumer.receive(200));
  }

  @Test
  void fanoutSendsToEveryBroker() throws Exception {
    var second = new Broker(Files.createDirectory(directory.resolve("second")));
    second.start("");
    try {
      var secondUrl = "tcp://127.0.0.1:" + second.port();
      var other = connectTo(secondUrl);
      var there = other.createSession(false, Session.AUTO_ACKNOWLEDGE).createConsumer(topic);
      var here = session.createConsumer(topic);
      var fanout = connectTo("fanout:(static:(" + url() + "," + secondUrl + "))");
      send(fanout.createSession(false, Session.AUTO_ACKNOWLEDGE), topic, "both");
      expect(here, "both");
      expect(there, "both");
      fanout.close();
      other.close();
    } finally {
      second.stop();
    }
  }

  private Session failover(int mode) throws JMSException {
    var connection = connectTo("failover:(" + url() + ")?maxReconnectDelay=50&" + QUICK_RETRIES);
    return connection.createSession(mode == Session.SESSION_TRANSACTED, mode);
  }

  /** Returns a connection that uses the proxy, and the broker itself once that fails. */
  private Connection behind(FaultProxy proxy, String... options) throws JMSException {
    var brokers = "failover:(tcp://127.0.0.1:" + proxy.port() + "," + url() + ")";
    return connectTo(brokers + "?randomize=false&maxReconnectDelay=50&" + String.join("&", options));
  }
}
