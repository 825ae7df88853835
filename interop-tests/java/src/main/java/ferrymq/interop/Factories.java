package ferrymq.interop;

import jakarta.jms.ConnectionFactory;
import org.apache.activemq.ActiveMQSslConnectionFactory;
import org.apache.qpid.jms.JmsConnectionFactory;

/** Chooses the JMS client that a URL is meant for. */
final class Factories {
    private Factories() {}

    static ConnectionFactory of(String url) {
        return isAmqp(url) ? new JmsConnectionFactory(url) : new ActiveMQSslConnectionFactory(url);
    }

    static boolean isAmqp(String url) {
        return url.matches("(failover:\\()?amqp.*");
    }
}
