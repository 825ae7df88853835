package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.ConnectionFactory;
import jakarta.jms.Destination;
import jakarta.jms.Queue;
import jakarta.jms.TemporaryQueue;
import jakarta.jms.Topic;
import java.util.Hashtable;
import java.util.Map;
import javax.naming.Context;
import javax.naming.InitialContext;
import org.apache.qpid.jms.jndi.JmsInitialContextFactory;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** Tests temporary destinations, anonymous producers and JNDI names. */
class AddressingTest extends JmsTest {
  @ParameterizedTest
  @CsvSource({"false, false", "false, true", "true, false", "true, true"})
  void aReplyReachesATemporaryDestination(boolean isTopic, boolean anonymous) throws Exception {
    Destination replies = isTopic ? session.createTemporaryTopic() : session.createTemporaryQueue();
    var requester = session.createConsumer(replies);
    var request = session.createTextMessage("ping");
    request.setJMSReplyTo(replies);
    send(queue, request);

    var responder = connect().createSession();
    var received = receive(responder.createConsumer(queue));
    assertEquals(replies, received.getJMSReplyTo());
    var response = responder.createTextMessage("pong");
    response.setJMSCorrelationID(received.getJMSMessageID());
    if (anonymous) {
      responder.createProducer(null).send(received.getJMSReplyTo(), response);
    } else {
      responder.createProducer(received.getJMSReplyTo()).send(response);
    }

    assertEquals(
        request.getJMSMessageID(), expectDelivery(requester, "pong", 1).getJMSCorrelationID());
  }

  @Test
  void aTemporaryQueueOutlastsItsSessionAndConsumers() throws Exception {
    var connection = connect();
    TemporaryQueue temporary;
    try (var creator = connection.createSession()) {
      temporary = creator.createTemporaryQueue();
      creator.createConsumer(temporary).close();
    }
    send(temporary, "a");
    expectOnly(connection.createSession().createConsumer(temporary), "a");
  }

  @Test
  void aTemporaryTopicReachesEachSubscriberAndNoWildcard() throws Exception {
    var temporary = session.createTemporaryTopic();
    var first = session.createConsumer(temporary);
    var second = session.createConsumer(temporary);
    var everything = session.createConsumer(session.createTopic(">"));
    send(temporary, "a");
    expectOnly(first, "a");
    expectOnly(second, "a");
    expectOnly(everything);
  }

  @Test
  void anAnonymousProducerTellsQueuesFromTopicsOfOneName() throws Exception {
    var sameNameTopic = session.createTopic(queue.getQueueName());
    var subscriber = session.createConsumer(sameNameTopic);
    var producer = session.createProducer(null);
    producer.send(queue, session.createTextMessage("queued"));
    producer.send(sameNameTopic, session.createTextMessage("published"));
    expectQueued(queue, "queued");
    expectOnly(subscriber, "published");
  }

  @Test
  void aCompositeNameReachesEachPart() throws Exception {
    var subscriber = session.createConsumer(topic);
    send(session.createQueue("orders,topic://prices"), "a");
    expectQueued(queue, "a");
    expectOnly(subscriber, "a");
  }

  @Test
  void jndiNamesWorkWithTheSimplifiedApi() throws Exception {
    var environment = new Hashtable<String, String>();
    environment.put(Context.INITIAL_CONTEXT_FACTORY, JmsInitialContextFactory.class.getName());
    environment.put("connectionfactory.broker", uri(broker.port()));
    environment.put("queue.work", "orders");
    environment.put("topic.feed", "prices");
    var names = new InitialContext(environment);
    try (var context = ((ConnectionFactory) names.lookup("broker")).createContext()) {
      var subscriber = context.createConsumer((Topic) names.lookup("feed"));
      context
          .createProducer()
          .send((Queue) names.lookup("work"), "order")
          .send(topic, Map.of("tea", 3));
      assertEquals(Map.of("tea", 3), subscriber.receiveBody(Map.class, TIMEOUT_MS));
    }
    expectQueued(queue, "order");
  }
}
