package ferrymq.interop;

import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;

/**
 * Sends persistent messages and consumes others, on one connection that it never opens again.
 *
 * <p>The arguments are a URL, the queue to consume from, and the queues to send to in turn. It
 * prints {@code confirmed TEXT} for each send, and {@code received TEXT} or {@code redelivered TEXT}
 * for each delivery. It stops sending when there is input.
 */
public final class Load {
    private Load() {}

    public static void main(String[] arguments) throws Exception {
        try (Connection connection = Factories.of(arguments[0]).createConnection()) {
            consume(connection.createSession(Session.AUTO_ACKNOWLEDGE), arguments[1]);
            connection.start();
            Session session = connection.createSession(Session.AUTO_ACKNOWLEDGE);
            MessageProducer producer = session.createProducer(null);
            for (int number = 0; System.in.available() == 0; number++) {
                String queue = arguments[2 + number % (arguments.length - 2)];
                String text = "jms-" + arguments[1] + "-" + number;
                Message message = session.createTextMessage(text);
                // Both clients repeat an unconfirmed send. The broker recognises ActiveMQ's repeat
                // by its producer's sequence number, but Qpid's only by a duplicate id.
                if (Factories.isAmqp(arguments[0])) {
                    message.setStringProperty("_AMQ_DUPL_ID", text);
                }
                producer.send(session.createQueue(queue), message);
                System.out.println("confirmed " + text);
                Thread.sleep(2);
            }
            System.in.readAllBytes();
        }
    }

    private static void consume(Session session, String queue) throws JMSException {
        session.createConsumer(session.createQueue(queue)).setMessageListener(message -> {
            try {
                String what = message.getJMSRedelivered() ? "redelivered " : "received ";
                System.out.println(what + message.getBody(String.class));
            } catch (JMSException e) {
                throw new IllegalStateException(e);
            }
        });
    }
}
