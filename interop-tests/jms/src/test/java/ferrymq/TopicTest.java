package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.DeliveryMode;
import jakarta.jms.MessageConsumer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

/** Tests non-durable topic subscriptions, both shared and unshared. */
class TopicTest extends JmsTest {
  @Test
  void everySubscriberGetsWhatIsPublishedWhileItIsSubscribed() throws Exception {
    send(topic, "before");
    var first = session.createConsumer(topic);
    var second = connect().createSession().createConsumer(topic);
    send(topic, "a", "b");
    send(session.createQueue(topic.getTopicName()), "for the queue of the same name");
    expectOnly(first, "a", "b");
    expectOnly(second, "a", "b");
  }

  @Test
  void eachSubscriberHasItsOwnSelector() throws Exception {
    var matches =
        Map.of(
            "s LIKE 'a_c%' AND s NOT IN ('abc')", List.of("abcd"),
            "n * 2 BETWEEN 4 AND 6", List.of("two"),
            "NOT (n = 2)", List.of("nine"),
            "n IS NULL AND s IS NULL", List.of("urgent"),
            "JMSType = 'alarm' AND JMSPriority > 8", List.of("urgent"),
            "JMSDeliveryMode = 'NON_PERSISTENT'", List.<String>of());
    var subscribers = new HashMap<String, MessageConsumer>();
    for (var selector : matches.keySet()) {
      subscribers.put(selector, session.createConsumer(topic, selector));
    }
    send(topic, text("abc", "s", "abc"), text("abcd", "s", "abcd"));
    send(topic, text("two", "n", 2), text("nine", "n", 9f));
    var urgent = session.createTextMessage("urgent");
    urgent.setJMSType("alarm");
    session.createProducer(topic).send(urgent, DeliveryMode.PERSISTENT, 9, 0);
    for (var selector : matches.keySet()) {
      assertEquals(matches.get(selector), drain(subscribers.get(selector)), selector);
    }
  }

  @Test
  void noLocalLeavesOutAllSessionsOfTheSameConnection() throws Exception {
    var connection = connect();
    var own = connection.createSession();
    var noLocal = own.createConsumer(topic, null, true);
    var plain = own.createConsumer(topic);
    send(connection.createSession(), topic, "local");
    send(topic, "foreign");
    expectOnly(noLocal, "foreign");
    expectOnly(plain, "local", "foreign");
  }

  @Test
  void wildcardsMatchWords() throws Exception {
    var oneWord = session.createConsumer(session.createTopic("prices.*"));
    var anyWords = session.createConsumer(session.createTopic("prices.>"));
    for (var name : List.of("prices", "prices.eu", "prices.eu.tea", "pricesx.eu")) {
      send(session.createTopic(name), name);
    }
    expectOnly(oneWord, "prices.eu");
    expectOnly(anyWords, "prices", "prices.eu", "prices.eu.tea");
  }

  @Test
  void sharedConsumersSplitTheMessagesAcrossConnections() throws Exception {
    var first = session.createSharedConsumer(topic, "s");
    var second = connect().createSession().createSharedConsumer(topic, "s");
    var otherName = session.createSharedConsumer(topic, "t");
    var otherClient = client("c").createSharedConsumer(topic, "s");
    expectOnly(second);
    send(topic, numbers(6));
    var shares = new ArrayList<>(drain(first));
    shares.addAll(drain(second));
    Collections.sort(shares);
    assertEquals(List.of(numbers(6)), shares);
    expectOnly(otherName, numbers(6));
    expectOnly(otherClient, numbers(6));
  }

  @Test
  void aSharedSubscriptionEndsWithItsLastConsumer() throws Exception {
    var first = session.createSharedConsumer(topic, "s");
    var second = session.createSharedConsumer(topic, "s");
    send(topic, "a", "b");
    first.close();
    assertEquals(List.of("a", "b"), drain(second).stream().sorted().toList());
    send(topic, "unread");
    second.close();
    send(topic, "unheard");
    expectOnly(session.createSharedConsumer(topic, "s"));
  }
}
