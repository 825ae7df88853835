package ferrymq;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Connection;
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
import java.util.Enumeration;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.stream.IntStream;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** Gives each test its own broker and an open session. Tests use only JMS 1.1, as 5.x has no more. */
abstract class OpenWireTest {
  /** How long to wait for something that must happen. Only a failing test waits this long. */
  static final long TIMEOUT_MS = 10_000;

  static final String NO_PREFETCH = "jms.prefetchPolicy.all=0";
  static final String QUICK_RETRIES =
      "jms.redeliveryPolicy.initialRedeliveryDelay=0&jms.redeliveryPolicy.redeliveryDelay=0";

  final Queue queue = new ActiveMQQueue("orders");
  final Queue deadLetters = new ActiveMQQueue("DLQ.orders");
  final Topic topic = new ActiveMQTopic("prices");

  /** What the exception listeners of all connections have been given. */
  final BlockingQueue<JMSException> errors = new LinkedBlockingQueue<>();

  Broker broker;
  Path directory;

  /** A session in {@code AUTO_ACKNOWLEDGE} mode, with the client's default settings. */
  Session session;

  private final List<Connection> connections = new ArrayList<>();

  @BeforeEach
  void startBroker(@TempDir Path directory) throws Exception {
    this.directory = directory;
    broker = new Broker(directory);
    broker.start("");
    session = session();
  }

  @AfterEach
  void stopBroker() throws Exception {
    try {
      for (var connection : connections) {
        try {
          connection.close();
        } catch (JMSException failure) {
          // The client may learn only while closing that a test has cut the connection.
          ((ActiveMQConnection) connection).getTransport().stop();
        }
      }
      connections.clear();
    } finally {
      broker.stop();
    }
  }

  /** Restarts the broker with these settings, and replaces {@link #session}. */
  void configure(String settings) throws Exception {
    stopBroker();
    broker.start(settings);
    session = session();
    errors.clear();
  }

  /** Kills and restarts the broker, and replaces {@link #session}. */
  void crash() throws Exception {
    broker.crashAndRestartOnItsPort();
    session = session();
  }

  String url(String... options) {
    var query = options.length == 0 ? "" : "?" + String.join("&", options);
    return "tcp://127.0.0.1:" + broker.port() + query;
  }

  /** Starts a connection, which is closed after the test. */
  <T extends Connection> T start(T connection) throws JMSException {
    connections.add(connection);
    connection.setExceptionListener(errors::add);
    connection.start();
    return connection;
  }

  Connection connectTo(String url) throws JMSException {
    return start(new ActiveMQConnectionFactory(url).createConnection());
  }

  Connection connect(String... options) throws JMSException {
    return connectTo(url(options));
  }

  /** Returns a session in {@code AUTO_ACKNOWLEDGE} mode on a new connection. */
  Session session(String... options) throws JMSException {
    return connect(options).createSession(false, Session.AUTO_ACKNOWLEDGE);
  }

  /** Returns a session in this mode on a new connection. */
  Session session(int mode, String... options) throws JMSException {
    return connect(options).createSession(mode == Session.SESSION_TRANSACTED, mode);
  }

  /** Creates a text message with one property. */
  TextMessage text(String text, String property, Object value) throws JMSException {
    var message = session.createTextMessage(text);
    message.setObjectProperty(property, value);
    return message;
  }

  void send(Destination to, Message... messages) throws JMSException {
    var producer = session.createProducer(to);
    for (var message : messages) {
      producer.send(message);
    }
    producer.close();
  }

  void send(Destination to, String... texts) throws JMSException {
    send(session, to, texts);
  }

  static void send(Session session, Destination to, String... texts) throws JMSException {
    var producer = session.createProducer(to);
    for (var text : texts) {
      producer.send(session.createTextMessage(text));
    }
    producer.close();
  }

  static Message receive(MessageConsumer consumer) throws JMSException {
    var message = consumer.receive(TIMEOUT_MS);
    assertNotNull(message, "no message arrived");
    return message;
  }

  static String textOf(Message message) throws JMSException {
    return ((TextMessage) message).getText();
  }

  /** Asserts that the next messages have these texts, and returns the last. */
  static Message expect(MessageConsumer consumer, String... texts) throws JMSException {
    Message message = null;
    for (var text : texts) {
      assertEquals(text, textOf(message = receive(consumer)));
    }
    return message;
  }

  /** Asserts that the next message has this text and this delivery count. */
  static Message expectDelivery(MessageConsumer consumer, String text, int count)
      throws JMSException {
    var message = expect(consumer, text);
    assertEquals(count, message.getIntProperty("JMSXDeliveryCount"), "deliveries of " + text);
    assertEquals(count > 1, message.getJMSRedelivered());
    return message;
  }

  /** Returns the texts that wait in a queue. */
  List<String> browse(Queue queue) throws JMSException {
    var texts = new ArrayList<String>();
    var browser = session.createBrowser(queue);
    for (Enumeration<?> messages = browser.getEnumeration(); messages.hasMoreElements(); ) {
      texts.add(textOf((Message) messages.nextElement()));
    }
    browser.close();
    return texts;
  }

  /** Asserts that exactly these texts wait in a queue, and consumes them. */
  void expectQueued(Queue queue, String... texts) throws JMSException {
    var consumer = session(NO_PREFETCH).createConsumer(queue);
    expect(consumer, texts);
    assertNull(consumer.receiveNoWait(), "a further message");
    consumer.close();
  }

  /** Waits until the broker has handled all that a session's connection has sent. */
  static void roundTrip(Session session) throws JMSException {
    session.createProducer(null).close();
  }

  static <T> T next(BlockingQueue<T> events) throws InterruptedException {
    var event = events.poll(TIMEOUT_MS, MILLISECONDS);
    assertNotNull(event, "no event arrived in time");
    return event;
  }

  static <T extends Throwable> T assertRefused(Class<T> type, String cause, Executable attempt) {
    var refusal = assertThrows(type, attempt);
    assertTrue(refusal.getMessage().contains(cause), refusal.getMessage());
    return refusal;
  }

  /** Returns the texts "0", "1" and so on, up to {@code count - 1}. */
  static String[] numbers(int count) {
    return IntStream.range(0, count).mapToObj(Integer::toString).toArray(String[]::new);
  }
}
