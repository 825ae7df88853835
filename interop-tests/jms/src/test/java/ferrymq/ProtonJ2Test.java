package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.Random;
import org.apache.qpid.protonj2.client.Client;
import org.apache.qpid.protonj2.client.Connection;
import org.apache.qpid.protonj2.client.ConnectionOptions;
import org.apache.qpid.protonj2.client.Delivery;
import org.apache.qpid.protonj2.client.Message;
import org.apache.qpid.protonj2.client.Receiver;
import org.apache.qpid.protonj2.client.ReceiverOptions;
import org.apache.qpid.protonj2.client.exceptions.ClientException;
import org.apache.qpid.protonj2.types.DescribedType;
import org.apache.qpid.protonj2.types.Symbol;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests the Qpid ProtonJ2 client, on its own and together with Qpid JMS. */
class ProtonJ2Test extends JmsTest {
  private record Described(Object getDescriptor, Object getDescribed) implements DescribedType {}

  private Client client;
  private Connection connection;

  @BeforeEach
  void connectProtonJ2() throws ClientException {
    client = Client.create();
    var options = new ConnectionOptions().sendTimeout(TIMEOUT_MS).requestTimeout(TIMEOUT_MS);
    connection = client.connect("127.0.0.1", broker.port(), options);
  }

  @AfterEach
  void closeProtonJ2() {
    client.close();
  }

  private void send(String address, Message<?> message) throws ClientException {
    var tracker = connection.send(message.to(address)).awaitSettlement(TIMEOUT_MS, MILLISECONDS);
    assertTrue(tracker.remoteState().isAccepted(), "the outcome is " + tracker.remoteState());
  }

  private static Delivery take(Receiver receiver) throws ClientException {
    var delivery = receiver.receive(TIMEOUT_MS, MILLISECONDS);
    assertNotNull(delivery, "no message arrived");
    return delivery;
  }

  /** Opens a receiver, and waits until the broker has accepted it. */
  private Receiver open(String address, ReceiverOptions options) throws Exception {
    return connection.openReceiver(address, options).openFuture().get(TIMEOUT_MS, MILLISECONDS);
  }

  @Test
  void aJmsProgramAnswersARequestOnADynamicNode() throws Exception {
    var replies = connection.openDynamicReceiver();
    send("orders", Message.create("ping").replyTo(replies.address()).property("n", 7));
    var request = receive(session.createConsumer(queue, "n = 7"));
    send(request.getJMSReplyTo(), request.getBody(String.class) + " pong");
    assertEquals("ping pong", take(replies).message().body());
  }

  @Test
  void describedAndCompoundPropertiesArePassedOnAndAnnotationsCanBeSelected() throws Exception {
    send("orders", Message.create("other").annotation("x-opt-n", 1));
    var message = Message.create("wanted").annotation("x-opt-n", 2).property("tags", List.of("a"));
    var span = new Described(Symbol.valueOf("com.microsoft:timespan"), 600L);
    send("orders", message.property("span", span));
    send("copies", message);

    var options = new ReceiverOptions();
    var selector = "\"m.x-opt-n\" = 2 AND span = 600";
    var filter = new Described(Symbol.valueOf("apache.org:selector-filter:string"), selector);
    options.sourceOptions().filters(Map.of("selector", filter));
    var received = take(open("orders", options)).message();
    assertEquals("wanted", received.body());
    assertEquals(600L, ((DescribedType) received.property("span")).getDescribed());
    assertEquals(List.of("a"), received.property("tags"));
    expectQueued(session.createQueue("copies"), "wanted");
  }

  @Test
  void aRejectedMessageBecomesADeadLetterAndAReleasedOneReturns() throws Exception {
    send("orders", Message.create("a").durable(true));
    var receiver = open("orders", new ReceiverOptions().autoAccept(false));
    take(receiver).release();
    take(receiver).reject("example:bad", "no such customer");
    var dead = take(open("DLQ.orders", new ReceiverOptions())).message();
    assertTrue(dead.annotation("x-opt-dead-letter-reason").toString().contains("no such customer"));
  }

  @Test
  void onlyCommittedSendsArrive() throws Exception {
    var transacted = connection.openSession();
    var sender = transacted.openSender("orders");
    transacted.beginTransaction();
    sender.send(Message.create("undone"));
    transacted.rollbackTransaction();
    transacted.beginTransaction();
    sender.send(Message.create("kept"));
    transacted.commitTransaction();
    expectQueued(queue, "kept");
  }

  @Test
  void aDurableSubscriptionCollectsMessagesWhileItIsDetached() throws Exception {
    var first = connection.openDurableReceiver("/topic/prices", "s");
    first.openFuture().get(TIMEOUT_MS, MILLISECONDS).detach();
    send(topic, "a");
    assertEquals("a", take(connection.openDurableReceiver("/topic/prices", "s")).message().body());
  }

  @Test
  void aStreamedMessageArrivesWhole() throws Exception {
    var bytes = new byte[1 << 20];
    new Random(1).nextBytes(bytes);
    try (var body = connection.openStreamSender("orders").beginMessage().body()) {
      body.write(bytes);
    }
    assertArrayEquals(bytes, receive(session.createConsumer(queue)).getBody(byte[].class));
  }

  @Test
  void aLinkPropertyGivesAReceiverPriority() throws Exception {
    var low = session.createConsumer(queue);
    var high = open("orders", new ReceiverOptions().properties(Map.of("rabbitmq:priority", 1)));
    // The broker handles this send after the receiver's credit, which has the same connection.
    send("orders", Message.create("a"));
    send("orders", Message.create("b"));
    assertEquals("a", take(high).message().body());
    assertEquals("b", take(high).message().body());
    expectOnly(low);
  }

  @Test
  void aStreamOffsetReplaysTheRetainedMessages() throws Exception {
    client.close();
    configure("[[policy]]\ntopics = 'prices'\nretain_messages = 10");
    connectProtonJ2();
    send(topic, "a");
    var name = "rabbitmq:stream-offset-spec";
    var options = new ReceiverOptions();
    options.sourceOptions().filters(Map.of(name, new Described(Symbol.valueOf(name), "first")));
    assertEquals("a", take(open("/topic/prices", options)).message().body());
  }

  @Test
  void aSubjectIsTheRoutingKeyOfAnExchange() throws Exception {
    var receiver = open("/exchange/logs/error.*", new ReceiverOptions());
    var sender = connection.openSender("/exchange/logs");
    sender.send(Message.create("skipped").subject("info.db"));
    sender.send(Message.create("wanted").subject("error.db"));
    assertEquals("wanted", take(receiver).message().body());
  }
}
