import jakarta.jms.JMSContext;
import java.util.Map;
import org.apache.qpid.jms.JmsConnectionFactory;

public class Send {
    public static void main(String[] args) {
        String port = System.getenv().getOrDefault("FERRYMQ_PORT", "5672");
        var factory = new JmsConnectionFactory("amqp://localhost:" + port);
        Map<String, Object> order = Map.of("item", "ferry ticket", "count", 2, "return", true);

        try (JMSContext broker = factory.createContext()) {
            broker.createProducer().send(broker.createQueue("orders"), order);
        }
    }
}
