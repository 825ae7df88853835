package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import jakarta.jms.Connection;
import jakarta.jms.ConnectionFactory;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.stream.IntStream;
import org.apache.qpid.jms.JmsConnection;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.jms.JmsQueue;
import org.apache.qpid.jms.JmsTopic;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.io.TempDir;

/** Gives each test its own broker and an open session, and closes them afterwards. */
abstract class JmsTest {
  /** How long to wait for something that must happen. Only a failing test waits this long. */
  static final long TIMEOUT_MS = 10_000;

  static final String NO_PREFETCH = "jms.prefetchPolicy.all=0";

  final Queue queue = new JmsQueue("orders");
  final Queue deadLetters = new JmsQueue("DLQ.orders");
  final Topic topic = new JmsTopic("prices");

  Broker broker;

  /** A session in {@code AUTO_ACKNOWLEDGE} mode. */
  Session session;

  private final List<Connection> connections = new ArrayList<>();

  @BeforeEach
  void startBroker(@TempDir Path directory) throws Exception {
    broker = new Broker(directory);
    broker.start("");
    session = connect().createSession();
  }

  @AfterEach
  void stopBroker() throws Exception {
    try {
      closeConnections();
    } finally {
      broker.stop();
    }
  }

  /** Restarts the broker with these settings, and replaces {@link #session}. */
  void configure(String settings) throws Exception {
    stopBroker();
    broker.start(settings);
    session = connect().createSession();
  }

  /** Kills and restarts the broker, and replaces {@link #session}. */
  void crash() throws Exception {
    broker.crashAndRestart();
    closeConnections();
    session = connect().createSession();
  }

  private void closeConnections() throws JMSException {
    for (var connection : connections) {
      try {
        connection.close();
      } catch (JMSException failure) {
        // The client may learn only while closing that a test has cut the connection.
        if (((JmsConnection) connection).isConnected()
            && !((JmsConnection) connection).isFailed()) {
          throw failure;
        }
      }
    }
    connections.clear();
  }

  /** Returns a URI with client timeouts, so that a missing response fails instead of hanging. */
  static String uri(int port, String... options) {
    var all = new ArrayList<>(List.of(options));
    for (var timeout : List.of("jms.request", "jms.send", "jms.close", "amqp.drain")) {
      all.add(timeout + "Timeout=" + TIMEOUT_MS);
    }
    return "amqp://127.0.0.1:" + port + "?" + String.join("&", all);
  }

  ConnectionFactory factory(String... options) {
    return new JmsConnectionFactory(uri(broker.port(), options));
  }

  /** Returns a started connection with these URI options. */
  Connection connect(String... options) throws JMSException {
    return connect(broker.port(), options);
  }

  Connection connect(int port, String... options) throws JMSException {
    var connection = new JmsConnectionFactory(uri(port, options)).createConnection();
    connections.add(connection);
    connection.start();
    return connection;
  }

  /** Returns a session on a new connection that has this client id. */
  Session client(String id) throws JMSException {
    return connect("jms.clientID=" + id).createSession();
  }

  /** Creates a text message with one property. */
  TextMessage text(String text, String property, Object value) throws JMSException {
    var message = session.createTextMessage(text);
    message.setObjectProperty(property, value);
    return message;
  }

  void send(Destination to, Message... messages) throws JMSException {
    try (var producer = session.createProducer(to)) {
      for (var message : messages) {
        producer.send(message);
      }
    }
  }

  void send(Destination to, String... texts) throws JMSException {
    send(session, to, texts);
  }

  static void send(Session session, Destination to, String... texts) throws JMSException {
    try (var producer = session.createProducer(to)) {
      for (var text : texts) {
        producer.send(session.createTextMessage(text));
      }
    }
  }

  static Message receive(MessageConsumer consumer) throws JMSException {
    var message = consumer.receive(TIMEOUT_MS);
    assertNotNull(message, "no message arrived");
    return message;
  }

  /** Asserts that the next messages have these texts. */
  static void expect(MessageConsumer consumer, String... texts) throws JMSException {
    for (var text : texts) {
      assertEquals(text, receive(consumer).getBody(String.class));
    }
  }

  /** Asserts that the consumer receives these texts and no further message. */
  static void expectOnly(MessageConsumer consumer, String... texts) throws JMSException {
    expect(consumer, texts);
    assertEquals(List.of(), drain(consumer), "further messages");
  }

  /** Asserts that the next message has this text and this delivery count. */
  static Message expectDelivery(MessageConsumer consumer, String text, int count)
      throws JMSException {
    var message = receive(consumer);
    assertEquals(text, message.getBody(String.class));
    assertEquals(count, message.getIntProperty("JMSXDeliveryCount"), "deliveries of " + text);
    assertEquals(count > 1, message.getJMSRedelivered());
    return message;
  }

  /**
   * Receives every message that is available now. Qpid JMS drains the link before {@code
   * receiveNoWait} returns null.
   */
  static List<String> drain(MessageConsumer consumer) throws JMSException {
    var texts = new ArrayList<String>();
    for (Message message; (message = consumer.receiveNoWait()) != null; ) {
      texts.add(message.getBody(String.class));
    }
    return texts;
  }

  /** Asserts that the queue holds exactly these texts, and consumes them. */
  void expectQueued(Queue queue, String... texts) throws JMSException {
    try (var consumer = session.createConsumer(queue)) {
      expectOnly(consumer, texts);
    }
  }

  static <T> T next(BlockingQueue<T> events) throws InterruptedException {
    var event = events.poll(TIMEOUT_MS, MILLISECONDS);
    assertNotNull(event, "no event arrived in time");
    return event;
  }

  /** Returns the texts "0", "1" and so on, up to {@code count - 1}. */
  static String[] numbers(int count) {
    return IntStream.range(0, count).mapToObj(Integer::toString).toArray(String[]::new);
  }
}
