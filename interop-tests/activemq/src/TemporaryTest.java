package ferrymq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Destination;
import jakarta.jms.InvalidDestinationException;
import jakarta.jms.JMSSecurityException;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import java.io.IOException;
import java.net.Socket;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTempQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests temporary destinations, and the advisories that announce them. */
class TemporaryTest extends OpenWireTest {
  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void aResponderOnAnotherConnectionReplies(boolean isTopic) throws Exception {
    Destination replies = isTopic ? session.createTemporaryTopic() : session.createTemporaryQueue();
    var requester = session.createConsumer(replies);
    var request = session.createTextMessage("ping");
    request.setJMSReplyTo(replies);
    send(queue, request);
    var responder = session();
    var replyTo = expect(responder.createConsumer(queue), "ping").getJMSReplyTo();
    assertEquals(replies, replyTo);
    send(responder, replyTo, "pong");
    expect(requester, "pong");
  }

  @Test
  void aStompClientRepliesToAnOpenWireClientAndTheReverse() throws Exception {
    try (var stomp = new Socket("127.0.0.1", broker.port())) {
      stomp.setSoTimeout((int) TIMEOUT_MS);
      var login = "CONNECT\n\n\0SUBSCRIBE\ndestination:/temp-queue/r\n\n\0";
      var request = "SEND\ndestination:/queue/orders\nreply-to:/temp-queue/r\n\nping\0";
      stomp.getOutputStream().write((login + request).getBytes(UTF_8));
      var reply = session.createTextMessage("pong");
      reply.setJMSReplyTo(session.createTemporaryQueue());
      send(expect(session.createConsumer(queue), "ping").getJMSReplyTo(), reply);

      assertTrue(readFrame(stomp).startsWith("CONNECTED"));
      var frame = readFrame(stomp);
      assertTrue(frame.endsWith("pong"), frame);
      var replyTo = frame.lines().filter(line -> line.startsWith("reply-to:")).findAny().orElseThrow();
      var answer = "SEND\n" + replyTo.replace("reply-to", "destination") + "\n\nthanks\0";
      stomp.getOutputStream().write(answer.getBytes(UTF_8));
      expect(session.createConsumer(reply.getJMSReplyTo()), "thanks");
    }
  }

  @Test
  void onlyTheOwnerConsumesAlthoughTheNameCanBeGuessed() throws Exception {
    var name = session.createTemporaryQueue().getQueueName();
    // The client's own check applies only to a destination that has the temporary type.
    var disguised = new ActiveMQQueue("orders,temp-queue://" + name);
    var other = session();
    assertThrows(JMSSecurityException.class, () -> other.createConsumer(disguised));
  }

  @Test
  void aTemporaryQueueEndsWithItsConnection() throws Exception {
    var owner = connect();
    var temporary = owner.createSession(false, Session.AUTO_ACKNOWLEDGE).createTemporaryQueue();
    awaitKnown(temporary, true);
    send(temporary, "accepted");
    owner.close();
    awaitKnown(temporary, false);
    var unwatching = session("jms.watchTopicAdvisories=false");
    assertThrows(InvalidDestinationException.class, () -> send(unwatching, temporary, "late"));
    assertNull(errors.poll());
  }

  @Test
  void anotherUserLearnsOfATemporaryOnlyFromAMessageThatNamesIt() throws Exception {
    broker.addUser("ann", "secret", "--send", "orders");
    broker.addUser("bob", "secret", "--consume", "orders");
    var ann = session("jms.userName=ann&jms.password=secret");
    var temporary = ann.createTemporaryQueue();
    session = session("jms.userName=bob&jms.password=secret");
    var own = session("jms.userName=bob&jms.password=secret").createTemporaryQueue();
    awaitKnown(own, true);
    assertFalse(isKnown(temporary));

    var request = ann.createTextMessage("ping");
    request.setJMSReplyTo(temporary);
    ann.createProducer(queue).send(request);
    send(expect(session.createConsumer(queue), "ping").getJMSReplyTo(), "pong");
    expect(ann.createConsumer(temporary), "pong");
  }

  private static String readFrame(Socket stomp) throws IOException {
    var frame = new StringBuilder();
    for (int octet; (octet = stomp.getInputStream().read()) > 0; ) {
      frame.append((char) octet);
    }
    return frame.toString();
  }

  private boolean isKnown(Queue temporary) {
    return !((ActiveMQSession) session).getConnection().isDeleted((ActiveMQTempQueue) temporary);
  }

  private void awaitKnown(Queue temporary, boolean expected) throws InterruptedException {
    while (isKnown(temporary) != expected) {
      Thread.sleep(5);
    }
  }
}
