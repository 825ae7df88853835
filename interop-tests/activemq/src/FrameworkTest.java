package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.ConnectionFactory;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.jms.JmsComponent;
import org.apache.camel.impl.DefaultCamelContext;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.messaginghub.pooled.jms.JmsPoolConnectionFactory;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.core.JmsMessagingTemplate;

/** Tests Spring Boot's ActiveMQ starter, its pool, and Camel, with only the broker's URL set. */
class FrameworkTest extends OpenWireTest {
  @EnableAutoConfiguration
  static class Application {
    @JmsListener(destination = "orders")
    String shout(String text) {
      if (text.equals("poison")) {
        throw new IllegalArgumentException("no");
      }
      return text + "!";
    }
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void springBootSendsListensRepliesAndDeadLetters(boolean isPooled) throws Exception {
    String[] properties = {
      "--spring.activemq.broker-url=" + url(QUICK_RETRIES),
      "--spring.activemq.pool.enabled=" + isPooled,
      "--spring.main.banner-mode=off",
      "--logging.level.root=off",
    };
    try (var context = SpringApplication.run(Application.class, properties)) {
      var factory = context.getBean(ConnectionFactory.class);
      assertEquals(isPooled, factory instanceof JmsPoolConnectionFactory);
      var template = context.getBean(JmsMessagingTemplate.class);
      for (var text : numbers(5)) {
        assertEquals(text + "!", template.convertSendAndReceive("orders", text, String.class));
      }
      template.convertAndSend("orders", "poison");
      assertEquals("poison", template.receiveAndConvert("DLQ.orders", String.class));
    }
  }

  @Test
  void camelRoutesRepliesAndTransacts() throws Exception {
    var camel = new DefaultCamelContext();
    camel.addComponent("jms", JmsComponent.jmsComponent(new ActiveMQConnectionFactory(url())));
    camel.addRoutes(
        new RouteBuilder() {
          @Override
          public void configure() {
            from("jms:queue:shout").transform(body().append("!"));
            from("jms:queue:orders?transacted=true").to("jms:queue:out");
          }
        });
    camel.start();
    try {
      var template = camel.createProducerTemplate();
      assertEquals("hello!", template.requestBody("jms:queue:shout", "hello", String.class));
      send(queue, numbers(20));
      expect(session.createConsumer(new ActiveMQQueue("out")), numbers(20));
    } finally {
      camel.stop();
    }
    expectQueued(queue);
  }
}
