import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import java.util.Map;
import org.apache.qpid.jms.JmsConnectionFactory;

public class Receive {
    public static void main(String[] args) throws JMSException {
        String port = System.getenv().getOrDefault("FERRYMQ_PORT", "5672");
        var factory = new JmsConnectionFactory("amqp://localhost:" + port);

        try (JMSContext broker = factory.createContext(JMSContext.CLIENT_ACKNOWLEDGE)) {
            JMSConsumer consumer = broker.createConsumer(broker.createQueue("orders"));
            while (true) {
                Message message = consumer.receive();
                System.out.println(message.getBody(Map.class));
                message.acknowledge();
            }
        }
    }
}
