package ferrymq;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;

/** Proxies one connection to the broker. Cutting it ends the connection without a closing frame. */
final class FaultProxy {
  private final ServerSocket listener = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"));
  private final Socket toBroker;
  private volatile Socket toClient;
  private volatile boolean dropsResponses;

  FaultProxy(Broker broker) throws IOException {
    this(broker, Long.MAX_VALUE);
  }

  /** Creates a proxy that forwards only the first {@code limit} bytes from the client. */
  FaultProxy(Broker broker, long limit) throws IOException {
    toBroker = new Socket("127.0.0.1", broker.port());
    inBackground(
        () -> {
          try (var client = listener.accept()) {
            toClient = client;
            listener.close();
            inBackground(() -> copyToBroker(client, limit));
            return copyToClient(client);
          }
        });
  }

  int port() {
    return listener.getLocalPort();
  }

  /** Returns whether a client has connected through this proxy. */
  boolean hasAcceptedClient() {
    return toClient != null;
  }

  private long copyToBroker(Socket client, long limit) throws IOException {
    var buffer = new byte[8192];
    long copied = 0;
    for (int count; (count = client.getInputStream().read(buffer)) > 0; copied += count) {
      var allowed = Math.max(0, Math.min(count, limit - copied));
      toBroker.getOutputStream().write(buffer, 0, (int) allowed);
    }
    return copied;
  }

  private long copyToClient(Socket client) throws IOException {
    var buffer = new byte[8192];
    long copied = 0;
    for (int count; (count = toBroker.getInputStream().read(buffer)) > 0; copied += count) {
      if (!dropsResponses) {
        client.getOutputStream().write(buffer, 0, count);
      }
    }
    return copied;
  }

  /** Discards all that the broker sends from now on. */
  void dropResponses() {
    dropsResponses = true;
  }

  /** Ends the client's connection, while the broker's side of it stays open. */
  void cutClientOnly() throws IOException {
    dropResponses();
    toClient.close();
  }

  void cut() throws IOException {
    toBroker.close();
  }

  /** Runs a copy on a daemon thread. The task swallows the exception that a cut causes. */
  private static void inBackground(Callable<Long> copy) {
    var thread = new Thread(new FutureTask<>(copy));
    thread.setDaemon(true);
    thread.start();
  }
}
