package ferrymq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.JMSContext;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.springframework.messaging.Message;
import org.springframework.messaging.converter.StringMessageConverter;
import org.springframework.messaging.simp.SimpMessagingTemplate;
import org.springframework.messaging.simp.broker.BrokerAvailabilityEvent;
import org.springframework.messaging.simp.stomp.StompBrokerRelayMessageHandler;
import org.springframework.messaging.simp.stomp.StompCommand;
import org.springframework.messaging.simp.stomp.StompHeaderAccessor;
import org.springframework.messaging.support.ExecutorSubscribableChannel;
import org.springframework.messaging.support.MessageBuilder;

/** Tests the relay of Spring's {@code enableStompBrokerRelay}. The test acts as the browser. */
class StompRelayTest {
  private static final String PASSWORD = "pass:word\\";

  private final ExecutorSubscribableChannel fromBrowser = new ExecutorSubscribableChannel();
  private final ExecutorSubscribableChannel fromApplication = new ExecutorSubscribableChannel();
  private final BlockingQueue<Message<?>> toBrowser = new LinkedBlockingQueue<>();
  private Broker broker;
  private StompBrokerRelayMessageHandler relay;

  @BeforeEach
  void start(@TempDir Path directory) throws Exception {
    broker = new Broker(directory);
    broker.addUser("application", PASSWORD, "--admin");
    broker.addUser("browsers", PASSWORD, "--consume", "/topic/prices.>", "--send", "orders");
    broker.start("");

    var prefixes = List.of("/topic", "/queue");
    relay =
        new StompBrokerRelayMessageHandler(
            fromBrowser, (message, timeout) -> toBrowser.add(message), fromApplication, prefixes);
    relay.setRelayPort(broker.port());
    relay.setSystemLogin("application");
    relay.setSystemPasscode(PASSWORD);
    relay.setClientLogin("browsers");
    relay.setClientPasscode(PASSWORD);
    var available = new CountDownLatch(1);
    relay.setApplicationEventPublisher(
        event -> {
          if (event instanceof BrokerAvailabilityEvent news && news.isBrokerAvailable()) {
            available.countDown();
          }
        });
    relay.start();
    assertTrue(available.await(JmsTest.TIMEOUT_MS, MILLISECONDS), "the relay did not connect");

    send(StompCommand.CONNECT, Map.of("accept-version", "1.1,1.2"), "");
    expect(StompCommand.CONNECTED);
  }

  @AfterEach
  void stop() throws InterruptedException {
    try {
      relay.stop();
    } finally {
      broker.stop();
    }
  }

  @Test
  void theApplicationAndJmsBothReachABrowser() throws Exception {
    var subscription = Map.of("destination", "/topic/prices.*", "id", "0", "receipt", "0");
    send(StompCommand.SUBSCRIBE, subscription, "");
    expect(StompCommand.RECEIPT);

    var template = new SimpMessagingTemplate(fromApplication);
    template.setMessageConverter(new StringMessageConverter());
    template.convertAndSend("/topic/prices.fuel", "från Spring");
    assertEquals("från Spring", text(expect(StompCommand.MESSAGE)));

    try (var jms = jms()) {
      jms.createProducer().send(jms.createTopic("prices.fares"), "från JMS");
    }
    assertEquals("från JMS", text(expect(StompCommand.MESSAGE)));
  }

  @Test
  void aBrowserSendsWithTheRelaysLoginAndPermissions() throws Exception {
    send(StompCommand.SEND, Map.of("destination", "/queue/orders"), "one ticket");
    try (var jms = jms()) {
      var order = jms.createConsumer(jms.createQueue("orders")).receive(JmsTest.TIMEOUT_MS);
      assertEquals("browsers", order.getStringProperty("JMSXUserID"));
      assertEquals("one ticket", new String(order.getBody(byte[].class), UTF_8));
    }

    send(StompCommand.SEND, Map.of("destination", "/topic/prices.fuel"), "free");
    assertTrue(text(expect(StompCommand.ERROR)).contains("no send permission"));
  }

  private JMSContext jms() {
    return new JmsConnectionFactory(JmsTest.uri(broker.port()))
        .createContext("application", PASSWORD);
  }

  private void send(StompCommand command, Map<String, String> headers, String body) {
    var accessor = StompHeaderAccessor.create(command);
    headers.forEach(accessor::setNativeHeader);
    if (headers.containsKey("destination")) {
      accessor.setDestination(headers.get("destination"));
    }
    accessor.setSessionId("browser");
    accessor.setLeaveMutable(true);
    fromBrowser.send(
        MessageBuilder.createMessage(body.getBytes(UTF_8), accessor.getMessageHeaders()));
  }

  private Message<?> expect(StompCommand command) throws InterruptedException {
    var frame = toBrowser.poll(JmsTest.TIMEOUT_MS, MILLISECONDS);
    assertNotNull(frame, "no " + command + " came");
    assertEquals(command, StompHeaderAccessor.wrap(frame).getCommand(), frame::toString);
    return frame;
  }

  private static String text(Message<?> frame) {
    return new String((byte[]) frame.getPayload(), UTF_8);
  }
}
