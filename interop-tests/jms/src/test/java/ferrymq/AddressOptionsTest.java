package ferrymq;

import static org.junit.jupiter.api.Assertions.assertThrows;

import jakarta.jms.JMSSecurityException;
import jakarta.jms.TransactionRolledBackException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests the options that programs for ActiveMQ Classic and Artemis add to a destination's name. */
class AddressOptionsTest extends JmsTest {
  @ParameterizedTest
  @ValueSource(strings = {"consumer.priority=5", "consumer-priority=5"})
  void theConsumerWithTheHigherPriorityGetsEverythingUntilItLeaves(String option) throws Exception {
    var low = session.createConsumer(queue);
    var high = session.createConsumer(session.createQueue("orders?" + option));
    send(queue, "a", "b", "c");
    expectOnly(low);
    expect(high, "a", "b");
    high.close();
    expectOnly(low, "c");
  }

  @Test
  void aProducersRingSizeKeepsTheNewestMessagesEvenAfterACrash() throws Exception {
    send(session.createQueue("orders?ring-size=2"), "a", "b", "c");
    crash();
    send(queue, "d");
    expectQueued(queue, "c", "d");
  }

  @Test
  void anAnonymousProducersRingSizeAppliesToo() throws Exception {
    var anonymous = session.createProducer(null);
    for (var text : numbers(3)) {
      anonymous.send(session.createQueue("orders?ring-size=1"), session.createTextMessage(text));
    }
    expectQueued(queue, "2");
  }

  @Test
  void aSubscribersRingSizeLimitsItsOwnSubscription() throws Exception {
    var client = client("c");
    var ring = client.createTopic("prices?ring-size=1");
    client.createDurableSubscriber(ring, "s").close();
    var other = session.createConsumer(topic);
    send(topic, "a", "b");
    expectOnly(client.createDurableSubscriber(ring, "s"), "b");
    expectOnly(other, "a", "b");
  }

  @Test
  void aProducerMakesItsQueueExclusive() throws Exception {
    var producer = session.createProducer(session.createQueue("orders?exclusive=true"));
    var first = session.createConsumer(queue);
    var second = session.createConsumer(queue);
    for (var text : numbers(4)) {
      producer.send(session.createTextMessage(text));
    }
    expectOnly(second);
    expectOnly(first, numbers(4));
  }

  @Test
  void aUserWhoMayNotManageCannotDropMessagesButMaySendToAnExclusiveAddress() throws Exception {
    send(queue, "a", "b");
    broker.addUser("shop", "secret", "--send", "orders", "--consume", "orders");
    session = connect("jms.username=shop", "jms.password=secret").createSession();
    var ring = session.createQueue("orders?ring-size=1");
    assertThrows(JMSSecurityException.class, () -> send(ring, "refused"));
    var exclusive = session.createQueue("orders?exclusive=true");
    send(exclusive, "c");
    expectQueued(exclusive, "a", "b", "c");
  }

  @Test
  void aSendWhoseOptionsAreRefusedRollsBackItsTransaction() throws Exception {
    send(queue, "a");
    broker.addUser("shop", "secret", "--send", "orders", "--consume", "orders");
    session = connect("jms.username=shop", "jms.password=secret").createSession(true, 0);
    var anonymous = session.createProducer(null);
    anonymous.send(queue, session.createTextMessage("undone"));
    anonymous.send(session.createQueue("orders?ring-size=1"), session.createTextMessage("refused"));
    assertThrows(TransactionRolledBackException.class, session::commit);
    expectQueued(queue, "a");
  }

  @Test
  void aRetroactiveConsumerBeginsWithTheRetainedMessages() throws Exception {
    configure("[[policy]]\ntopics = 'prices'\nretain_messages = 2");
    send(topic, "a", "b", "c");
    var plain = session.createConsumer(topic);
    var retroactive =
        session.createConsumer(session.createTopic("prices?consumer.retroactive=true"));
    send(topic, "d");
    expectOnly(retroactive, "b", "c", "d");
    expectOnly(plain, "d");
  }
}
