package ferrymq;

import static org.junit.jupiter.api.Assertions.assertThrows;

import jakarta.jms.JMSException;
import org.junit.jupiter.api.Test;

/** Tests durable subscriptions, both shared and unshared. */
class DurableSubscriptionTest extends JmsTest {
  private static final String ID = "jms.clientID=c";

  @Test
  void aSubscriptionCollectsWhileItsClientIsOfflineAndThenResumes() throws Exception {
    try (var connection = connect(ID)) {
      var subscriber = connection.createSession().createDurableConsumer(topic, "s");
      send(topic, "a", "b");
      expect(subscriber, "a");
    }
    send(topic, "c");
    expectOnly(client("other").createDurableConsumer(topic, "s"));
    expectOnly(client("c").createDurableConsumer(topic, "s"), "b", "c");
  }

  @Test
  void aSubscriptionSurvivesACrashWithItsMessagesAndSelector() throws Exception {
    client("c").createDurableConsumer(topic, "s", "n > 1", false).close();
    send(topic, text("a", "n", 1), text("b", "n", 2));
    crash();
    send(topic, text("c", "n", 1), text("d", "n", 2));
    expectOnly(client("c").createDurableConsumer(topic, "s", "n > 1", false), "b", "d");
  }

  @Test
  void aChangedSelectorRecreatesTheSubscription() throws Exception {
    var client = client("c");
    client.createDurableConsumer(topic, "s", "n > 0", false).close();
    send(topic, text("old", "n", 2));
    var changed = client.createDurableConsumer(topic, "s", "n > 1", false);
    send(topic, text("small", "n", 1), text("new", "n", 2));
    expectOnly(changed, "new");
  }

  @Test
  void aChangedTopicRecreatesTheSubscription() throws Exception {
    var client = client("c");
    var news = client.createTopic("news");
    client.createDurableConsumer(topic, "s").close();
    send(topic, "old");
    var changed = client.createDurableConsumer(news, "s");
    send(topic, "price");
    send(news, "news");
    expectOnly(changed, "news");
  }

  @Test
  void unsubscribingDeletesTheSubscriptionPermanently() throws Exception {
    var client = client("c");
    client.createDurableConsumer(topic, "s").close();
    send(topic, "before");
    client.unsubscribe("s");
    crash();
    send(topic, "after");
    expectOnly(client("c").createDurableConsumer(topic, "s"));
  }

  @Test
  void noLocalLeavesOutEveryConnectionWithTheClientId() throws Exception {
    try (var connection = connect(ID)) {
      var own = connection.createSession();
      own.createDurableConsumer(topic, "s", null, true);
      send(own, topic, "local");
    }
    var client = client("c");
    send(client, topic, "local again");
    send(topic, "foreign");
    expectOnly(client.createDurableConsumer(topic, "s", null, true), "foreign");
  }

  @Test
  void aSharedSubscriptionSurvivesACrashAndSplitsItsBacklog() throws Exception {
    session.createSharedDurableConsumer(topic, "s").close();
    send(topic, "a", "b", "c");
    crash();
    var first = connect(NO_PREFETCH).createSession().createSharedDurableConsumer(topic, "s");
    var second = connect(NO_PREFETCH).createSession().createSharedDurableConsumer(topic, "s");
    expect(first, "a");
    expect(second, "b");
    expectOnly(first, "c");
  }

  @Test
  void durableAndNonDurableSharedSubscriptionsOfOneNameAreSeparate() throws Exception {
    var client = client("c");
    var durable = client.createSharedDurableConsumer(topic, "s");
    var nonDurable = client.createSharedConsumer(topic, "s");
    send(topic, "a", "b");
    expectOnly(durable, "a", "b");
    expectOnly(nonDurable, "a", "b");
  }

  @Test
  void aSharedSubscriptionInUseCanBeNeitherChangedNorRemoved() throws Exception {
    var active = connect().createSession().createSharedDurableConsumer(topic, "s");
    assertThrows(
        JMSException.class, () -> session.createSharedDurableConsumer(topic, "s", "n = 1"));
    assertThrows(JMSException.class, () -> session.unsubscribe("s"));
    send(topic, "a", "b");
    expect(active, "a");
    active.close();
    session.unsubscribe("s");
    expectOnly(session.createSharedDurableConsumer(topic, "s"));
  }

  @Test
  void anUnsharedSubscriptionInUseCanBeNeitherJoinedNorRemoved() throws Exception {
    var connection = connect(ID);
    var active = connection.createSession().createDurableConsumer(topic, "s");
    var other = connection.createSession();
    assertThrows(JMSException.class, () -> other.createDurableConsumer(topic, "s"));
    assertThrows(JMSException.class, () -> other.unsubscribe("s"));
    send(topic, "a");
    expectOnly(active, "a");
  }

  @Test
  void aVirtualTopicsQueueCollectsLikeASubscription() throws Exception {
    var virtual = session.createQueue("Consumer.billing.VirtualTopic.orders");
    session.createConsumer(virtual).close();
    send(session.createTopic("VirtualTopic.orders"), "a", "b");
    expectQueued(virtual, "a", "b");
  }
}
