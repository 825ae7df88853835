package ferrymq;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;

/** Carries one connection to the broker until it is cut, which gives AMQP no chance to close. */
final class Cable {
  private final ServerSocket entrance = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"));
  private final Socket toBroker;
  private volatile boolean hasCarried;

  Cable(Broker broker) throws IOException {
    this(broker, Long.MAX_VALUE);
  }

  /** A cable that passes on only the first {@code limit} bytes from the client. */
  Cable(Broker broker, long limit) throws IOException {
    toBroker = new Socket("127.0.0.1", broker.port());
    inBackground(
        () -> {
          try (entrance;
              var toClient = entrance.accept()) {
            hasCarried = true;
            inBackground(() -> copyToBroker(toClient, limit));
            return toBroker.getInputStream().transferTo(toClient.getOutputStream());
          }
        });
  }

  int port() {
    return entrance.getLocalPort();
  }

  /** Whether a client has connected through it. */
  boolean hasCarried() {
    return hasCarried;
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

  void cut() throws IOException {
    toBroker.close();
  }

  /** The copying ends in an exception when the cable is cut, which the task swallows. */
  private static void inBackground(Callable<Long> copy) {
    var thread = new Thread(new FutureTask<>(copy));
    thread.setDaemon(true);
    thread.start();
  }
}
