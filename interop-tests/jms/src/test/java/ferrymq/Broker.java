package ferrymq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.zip.CRC32;

/** Runs the real binary on a free loopback port. Its log is appended to target/broker.log. */
final class Broker {
  private static final String LISTENING = "listening on 127.0.0.1:";
  private static final File LOG = new File(System.getProperty("broker.log"));

  private final Path config;
  private final Path data;
  private Process process;
  private int port;
  private long logStart;

  Broker(Path directory) {
    config = directory.resolve("ferrymq.toml");
    data = directory.resolve("data");
  }

  /** Starts the broker with these settings, on the data that an earlier run left. */
  void start(String settings) throws IOException {
    start(settings, 0);
  }

  private void start(String settings, int wantedPort) throws IOException {
    Files.writeString(config, settings);
    logStart = LOG.length();
    var command = new ArrayList<>(List.of(binary(), "serve"));
    command.addAll(List.of("--config", config.toString(), "--data-dir", data.toString()));
    command.addAll(List.of("--listen", "127.0.0.1:" + wantedPort, "--http", "127.0.0.1:0"));
    process = new ProcessBuilder(command).redirectError(Redirect.appendTo(LOG)).start();
    var output = process.inputReader();
    for (var line = output.readLine(); line != null; line = output.readLine()) {
      if (line.startsWith(LISTENING)) {
        port = Integer.parseInt(line.substring(LISTENING.length()));
      } else if (line.startsWith("ready")) {
        return;
      }
    }
    throw new IOException("the broker ended before it was ready: see " + LOG);
  }

  /** Adds a user with these flags of {@code ferrymq user add}. */
  void addUser(String name, String password, String... rights) throws Exception {
    var command = new ArrayList<>(List.of(binary(), "user", "add", name));
    command.addAll(List.of("--data-dir", data.toString()));
    command.addAll(List.of(rights));
    var adding = new ProcessBuilder(command).redirectError(Redirect.appendTo(LOG)).start();
    try (var input = adding.outputWriter(UTF_8)) {
      input.write(password);
    }
    assertEquals(0, adding.waitFor(), "the exit status of `ferrymq user add`");
  }

  private static String binary() {
    return Objects.requireNonNull(System.getenv("FERRYMQ_BIN"), "FERRYMQ_BIN is not set");
  }

  int port() {
    return port;
  }

  /** Returns what the broker has logged since it last started. */
  String log() throws IOException {
    try (var log = Files.newInputStream(LOG.toPath())) {
      log.skipNBytes(logStart);
      return new String(log.readAllBytes(), UTF_8);
    }
  }

  /** Kills the broker with SIGKILL, and starts it again on another port. */
  void crashAndRestart() throws IOException, InterruptedException {
    process.destroyForcibly().waitFor();
    start(Files.readString(config));
  }

  /** Kills the broker with SIGKILL, and starts it again where its clients can reconnect. */
  void crashAndRestartOnItsPort() throws IOException, InterruptedException {
    process.destroyForcibly().waitFor();
    start(Files.readString(config), port);
  }

  /** Stops the broker with SIGTERM. Fails if it had already died or does not stop cleanly. */
  void stop() throws InterruptedException {
    try {
      process.toHandle().destroy();
      assertTrue(process.waitFor(10, SECONDS), "the broker did not stop");
      assertEquals(0, process.exitValue(), "the broker's exit status");
    } finally {
      process.destroyForcibly();
    }
  }

  /** Returns the modification time and a checksum of each file in the data directory. */
  Map<Path, String> files() throws IOException {
    var files = new TreeMap<Path, String>();
    try (var paths = Files.walk(data)) {
      for (var path : paths.filter(Files::isRegularFile).toList()) {
        var checksum = new CRC32();
        checksum.update(Files.readAllBytes(path));
        files.put(path, Files.getLastModifiedTime(path) + " " + checksum.getValue());
      }
    }
    return files;
  }
}
