import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;

/** Runs Artemis from the URL of a broker.xml. */
public class Launch {
    public static void main(String[] arguments) throws Exception {
        var broker = new EmbeddedActiveMQ().setConfigResourcePath(arguments[0]).start();
        Integer statusPort = Integer.getInteger("race.statusPort");
        if (statusPort != null) {
            serveStatus(broker.getActiveMQServer(), statusPort);
        }
        Thread.currentThread().join();
    }

    /** Answers `GET /synchronized` with 200 while a backup is in sync, and otherwise with 503. */
    private static void serveStatus(ActiveMQServer broker, int port) throws IOException {
        var http = HttpServer.create(new InetSocketAddress("127.0.0.1", port), 0);
        http.createContext("/synchronized", exchange -> {
            exchange.sendResponseHeaders(broker.isReplicaSync() ? 200 : 503, -1);
            exchange.close();
        });
        http.start();
    }
}
