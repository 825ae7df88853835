package ferrymq.interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.Map;
import javax.transaction.xa.XAException;

/** Runs Qpid JMS or ActiveMQ's client for the tests. harness/drivers.py describes the requests. */
public final class Driver {
    private record Request(
            String op, String uri, String user, String password, String address, Description message) {}

    private Driver() {}

    public static void main(String[] arguments) throws IOException {
        Gson json = new GsonBuilder().serializeNulls().create();
        var requests = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var responses = new PrintStream(System.out, true, UTF_8);
        for (String line; (line = requests.readLine()) != null; ) {
            responses.println(json.toJson(respond(json.fromJson(line, Request.class))));
        }
        // ActiveMQ's client leaves threads behind that would delay the exit.
        System.exit(0);
    }

    private static Map<String, Object> respond(Request request) {
        try {
            return switch (request.op) {
                case "prepare" -> {
                    Branches.prepare(request.uri, request.address);
                    yield Map.of();
                }
                case "commit" -> Map.of("codes", Branches.commitAll(request.uri));
                default -> sendOrReceive(request);
            };
        } catch (JMSException | XAException e) {
            return Map.of("error", e.toString());
        }
    }

    private static Map<String, Object> sendOrReceive(Request request) throws JMSException {
        var factory = Factories.of(request.uri);
        try (Connection connection = factory.createConnection(request.user, request.password)) {
            connection.start();
            Session session = connection.createSession(Session.AUTO_ACKNOWLEDGE);
            Queue queue = session.createQueue(request.address);
            if (request.op.equals("send")) {
                Description message = request.message;
                int mode = message.durable() ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT;
                session.createProducer(queue).send(message.build(session), mode, message.priority(), 0);
                return Map.of();
            }
            Message message = session.createConsumer(queue).receive(20_000);
            if (message == null) {
                return Map.of("error", "no message came");
            }
            return Map.of("message", Description.of(message));
        }
    }
}
