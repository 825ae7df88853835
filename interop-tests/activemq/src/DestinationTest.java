package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.DeliveryMode;
import jakarta.jms.InvalidClientIDException;
import jakarta.jms.InvalidDestinationException;
import jakarta.jms.InvalidSelectorException;
import jakarta.jms.JMSException;
import jakarta.jms.ResourceAllocationException;
import jakarta.jms.Session;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests queues, topics and the features that ActiveMQ's destinations have. */
class DestinationTest extends OpenWireTest {
  @Test
  void aTopicReachesEverySubscriberThatSelectsAMessage() throws Exception {
    var all = session().createConsumer(topic);
    var selective = session().createConsumer(topic, "n > 1");
    var notLocal = session.createConsumer(topic, null, true);
    send(topic, text("a", "n", 1), text("b", "n", 2));
    send(session(), topic, "c");
    expect(all, "a", "b", "c");
    expect(selective, "b");
    expect(notLocal, "c");
  }

  @Test
  void aDurableSubscriptionSurvivesACrashUntilItIsDeleted() throws Exception {
    var owner = session("jms.clientID=app");
    owner.createDurableSubscriber(topic, "audit").close();
    send(topic, "kept");
    crash();
    var again = session("jms.clientID=app");
    var subscriber = again.createDurableSubscriber(topic, "audit");
    expect(subscriber, "kept");
    assertThrows(JMSException.class, () -> again.unsubscribe("audit"));
    subscriber.close();
    again.unsubscribe("audit");
    assertThrows(InvalidDestinationException.class, () -> again.unsubscribe("audit"));
  }

  @Test
  void aClientIdHasOneConnectionAtATime() throws Exception {
    var first = connect("jms.clientID=app");
    assertThrows(InvalidClientIDException.class, () -> connect("jms.clientID=app"));
    first.close();
    connect("jms.clientID=app");
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 1, 7, 500})
  void aBrowserSeesEveryMessageAndRemovesNone(int prefetch) throws Exception {
    session = session("jms.prefetchPolicy.all=" + prefetch);
    assertEquals(List.of(), browse(queue));
    send(queue, numbers(49));
    assertEquals(List.of(numbers(49)), browse(queue));
    expectQueued(queue, numbers(49));
  }

  @Test
  void aGroupStaysWithOneConsumer() throws Exception {
    var first = session().createConsumer(queue);
    var second = session().createConsumer(queue);
    send(queue, text("a1", "JMSXGroupID", "a"), text("b1", "JMSXGroupID", "b"));
    send(queue, text("b2", "JMSXGroupID", "b"), text("a2", "JMSXGroupID", "a"));
    expect(first, "a1", "a2");
    assertEquals("b", expect(second, "b1", "b2").getStringProperty("JMSXGroupID"));
  }

  @Test
  void priorityOrdersAQueueAndExpiryEmptiesIt() throws Exception {
    var producer = session.createProducer(queue);
    producer.send(session.createTextMessage("low"), DeliveryMode.PERSISTENT, 1, 0);
    producer.send(session.createTextMessage("expired"), DeliveryMode.PERSISTENT, 5, 1);
    producer.send(session.createTextMessage("high"), DeliveryMode.PERSISTENT, 9, 0);
    Thread.sleep(20);
    expectQueued(queue, "high", "low");
  }

  @Test
  void aDelayedMessageComesLaterAndIsNotDelayedAgainWhenForwarded() throws Exception {
    send(queue, text("later", "AMQ_SCHEDULED_DELAY", 300L), session.createTextMessage("now"));
    var later = expect(session.createConsumer(queue), "now", "later");
    assertFalse(later.propertyExists("AMQ_SCHEDULED_DELAY"));
  }

  @Test
  void eachMessageOfAScheduleHasItsOwnId() throws Exception {
    var message = text("tick", "AMQ_SCHEDULED_PERIOD", 20L);
    message.setIntProperty("AMQ_SCHEDULED_REPEAT", 2);
    send(queue, message);
    // A client that fails over hides any message whose id it has seen.
    var failover = connectTo("failover:(" + url() + ")");
    var consumer = failover.createSession(false, Session.AUTO_ACKNOWLEDGE).createConsumer(queue);
    var ids = new HashSet<String>();
    for (int count = 0; count < 3; count++) {
      var tick = expect(consumer, "tick");
      assertNotNull(tick.getStringProperty("scheduledJobId"));
      assertTrue(ids.add(tick.getJMSMessageID()));
    }
  }

  @Test
  void aVirtualTopicFillsEachConsumersQueue() throws Exception {
    var names = List.of("Consumer.A.VirtualTopic.orders", "Consumer.B.VirtualTopic.orders");
    for (var name : names) {
      session.createConsumer(new ActiveMQQueue(name)).close();
    }
    send(new ActiveMQTopic("VirtualTopic.orders"), "both");
    for (var name : names) {
      expectQueued(new ActiveMQQueue(name), "both");
    }
  }

  @Test
  void compositesAndWildcardsNameSeveralDestinations() throws Exception {
    var subscriber = session.createConsumer(new ActiveMQTopic("news.>"));
    send(new ActiveMQQueue("eu.a,eu.b,topic://news.eu"), "all");
    assertEquals(new ActiveMQTopic("news.eu"), expect(subscriber, "all").getJMSDestination());
    var consumer = session.createConsumer(new ActiveMQQueue("eu.*"));
    var sources = List.of(receive(consumer).getJMSDestination(), receive(consumer).getJMSDestination());
    assertEquals(Set.of(new ActiveMQQueue("eu.a"), new ActiveMQQueue("eu.b")), Set.copyOf(sources));
  }

  @ParameterizedTest
  @ValueSource(strings = {"consumer.exclusive=true", "consumer.priority=10"})
  void anOptionGivesOneConsumerEveryMessage(String option) throws Exception {
    var other = session().createConsumer(queue);
    var preferred = session().createConsumer(new ActiveMQQueue("orders?" + option));
    send(queue, numbers(10));
    expect(preferred, numbers(10));
    preferred.close();
    send(queue, "last");
    expect(other, "last");
  }

  @Test
  void aRetroactiveConsumerGetsWhatTheTopicRetains() throws Exception {
    configure("[[policy]]\ntopics = \"prices\"\nretain_messages = 2\n");
    send(topic, "a", "b", "c");
    expect(session.createConsumer(new ActiveMQTopic("prices?consumer.retroactive=true")), "b", "c");
  }

  @Test
  void aRefusalIsTheRightExceptionAndClosesNothing() throws Exception {
    configure("[limits]\nselector_size = 20\nsubscriptions = 1\n");
    assertThrows(
        InvalidSelectorException.class, () -> session.createConsumer(queue, "a = 1 OR b = 2 OR c = 3"));
    var advisories = new ActiveMQTopic("ActiveMQ.Advisory.Connection");
    assertThrows(InvalidDestinationException.class, () -> session.createConsumer(advisories));
    var consumer = session.createConsumer(queue);
    assertThrows(ResourceAllocationException.class, () -> session.createConsumer(topic));
    send(queue, "works");
    expect(consumer, "works");
  }
}
