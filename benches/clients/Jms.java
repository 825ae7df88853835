import jakarta.jms.ConnectionFactory;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSProducer;
import jakarta.jms.Queue;
import java.net.URI;
import java.util.Locale;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * A load from Qpid JMS or ActiveMQ's client with its default settings, which make each send persistent
 * and synchronous. It takes the arguments that tracker.py describes. With any further argument, the
 * messages are not persistent.
 */
public class Jms {
    private static final int WINDOW = 1000;

    public static void main(String[] arguments) {
        URI url = URI.create(arguments[0]);
        String server = url.getHost() + ":" + url.getPort();
        ConnectionFactory factory = url.getScheme().equals("amqp")
                ? new JmsConnectionFactory("amqp://" + server)
                : new ActiveMQConnectionFactory("tcp://" + server);
        String[] login = url.getUserInfo() == null ? new String[2] : url.getUserInfo().split(":");
        try (JMSContext sending = factory.createContext(login[0], login[1]);
                JMSContext receiving = factory.createContext(login[0], login[1])) {
            int mode = arguments.length > 4 ? DeliveryMode.NON_PERSISTENT : DeliveryMode.PERSISTENT;
            JMSProducer producer = sending.createProducer().setDeliveryMode(mode);
            Queue queue = sending.createQueue(arguments[1]);
            long started = System.currentTimeMillis() + millis(arguments[2]);
            long ends = started + millis(arguments[3]);
            long measured = exchange(producer, receiving.createConsumer(queue), queue, started, ends);
            double seconds = (System.currentTimeMillis() - started) / 1000.0;
            String report = "{\"rate\": %f, \"started\": %f, \"seconds\": %f}%n";
            System.out.printf(Locale.ROOT, report, measured / seconds, started / 1000.0, seconds);
        }
    }

    /** Returns how many messages arrived after the warm-up. */
    private static long exchange(
            JMSProducer producer, JMSConsumer consumer, Queue queue, long started, long ends) {
        Semaphore window = new Semaphore(WINDOW);
        AtomicLong received = new AtomicLong();
        AtomicLong measured = new AtomicLong();
        consumer.setMessageListener(message -> {
            if (!body(received.incrementAndGet()).equals(text(message))) {
                System.err.println("message " + received + " was lost, reordered or altered");
                Runtime.getRuntime().halt(1);
            }
            measured.addAndGet(System.currentTimeMillis() >= started ? 1 : 0);
            window.release();
        });
        for (long sent = 1; System.currentTimeMillis() < ends; sent++) {
            window.acquireUninterruptibly();
            producer.send(queue, body(sent));
        }
        window.acquireUninterruptibly(WINDOW);
        return measured.get();
    }

    private static String body(long number) {
        String digits = Long.toString(number);
        return " ".repeat(1024 - digits.length()) + digits;
    }

    private static String text(jakarta.jms.Message message) {
        try {
            return message.getBody(String.class);
        } catch (jakarta.jms.JMSException notText) {
            return null;
        }
    }

    private static long millis(String seconds) {
        return Math.round(1000 * Double.parseDouble(seconds));
    }
}
