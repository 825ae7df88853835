package ferrymq;

import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Session;
import org.apache.qpid.jms.message.JmsMessageSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests when each acknowledgement mode removes a message, and when it is redelivered. */
class AcknowledgementTest extends JmsTest {
  @ParameterizedTest
  @ValueSource(ints = {Session.AUTO_ACKNOWLEDGE, Session.DUPS_OK_ACKNOWLEDGE})
  void receivedMessagesAreRemovedAndPrefetchedOnesAreNotMarkedRedelivered(int mode) throws Exception {
    send(queue, "a", "b", "c");
    try (var connection = connect()) {
      expect(connection.createSession(mode).createConsumer(queue), "a");
    }
    var consumer = session.createConsumer(queue);
    expectDelivery(consumer, "b", 1);
    expectDelivery(consumer, "c", 1);
    expectOnly(consumer);
  }

  @Test
  void clientAcknowledgementCoversAllReceivedSoFarAndNoMore() throws Exception {
    send(queue, "a", "b", "c", "d");
    try (var client = connect().createSession(Session.CLIENT_ACKNOWLEDGE)) {
      var consumer = client.createConsumer(queue);
      expect(consumer, "a");
      receive(consumer).acknowledge();
      expect(consumer, "c");
    }
    var consumer = session.createConsumer(queue);
    expectDelivery(consumer, "c", 2);
    expectDelivery(consumer, "d", 1);
    expectOnly(consumer);
  }

  @Test
  void recoverRedeliversUnacknowledgedMessages() throws Exception {
    send(queue, "a", "b", "c");
    try (var client = connect().createSession(Session.CLIENT_ACKNOWLEDGE)) {
      var consumer = client.createConsumer(queue);
      receive(consumer).acknowledge();
      expect(consumer, "b");
      client.recover();
      expectDelivery(consumer, "b", 2);
      expectDelivery(consumer, "c", 1).acknowledge();
    }
    expectQueued(queue);
  }

  @Test
  void aMessageCanBeAcknowledgedAfterItsConsumerIsClosed() throws Exception {
    send(queue, "a", "b");
    try (var client = connect().createSession(Session.CLIENT_ACKNOWLEDGE)) {
      var consumer = client.createConsumer(queue);
      var message = receive(consumer);
      consumer.close();
      message.acknowledge();
    }
    expectQueued(queue, "b");
  }

  @Test
  void aLostConnectionsMessagesAreRedeliveredInOrder() throws Exception {
    send(queue, "a", "b");
    var proxy = new FaultProxy(broker);
    var client = connect(proxy.port()).createSession(Session.CLIENT_ACKNOWLEDGE);
    expect(client.createConsumer(queue), "a", "b");
    proxy.cut();
    var consumer = session.createConsumer(queue);
    expectDelivery(consumer, "a", 2);
    expectDelivery(consumer, "b", 2);
  }

  @Test
  void aMessageDeliveredBeforeACrashIsMarkedRedelivered() throws Exception {
    send(queue, "a");
    expect(connect().createSession(Session.CLIENT_ACKNOWLEDGE).createConsumer(queue), "a");
    crash();
    assertTrue(receive(session.createConsumer(queue)).getJMSRedelivered());
  }

  @Test
  void aRejectedMessageIsDeadLetteredAtOnce() throws Exception {
    send(queue, "bad");
    var client = connect().createSession(Session.CLIENT_ACKNOWLEDGE);
    var consumer = client.createConsumer(queue);
    var message = receive(consumer);
    message.setIntProperty(JmsMessageSupport.JMS_AMQP_ACK_TYPE, JmsMessageSupport.REJECTED);
    message.acknowledge();
    expectQueued(deadLetters, "bad");
    expectOnly(consumer);
  }
}
